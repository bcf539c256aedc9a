"""A federation and a node in format 1, as the released commit d36f3bb wrote them, resume their run."""

import ucda
from tests.support.deployment import Deployment
from tests.support.released_files import extract_released_files
from tests.support.waiting import wait_until
from ucda.common.protocol.invitation import Address
from ucda.server.federation.directory import Federation
from ucda.server.run.stored_run import StoredRun


def test_released_federation_and_node_resume_their_run(tmp_path):
    root = extract_released_files(tmp_path)
    run_directory = root / "remote"
    federation = Federation(root / "fed")
    (queued_run,) = federation.list_open_runs()
    assert not (queued_run.directory / "device").exists()
    assert queued_run.device_name == "auto"

    old_port = Address.parse(federation.settings.address).port
    with Deployment(root) as deployment:
        for path in (root / "fed/federation.toml", root / "node/invitation.toml"):
            path.write_text(path.read_text().replace(f":{old_port}", f":{deployment.port}"))
        deployment.start_federation()
        deployment.start_node("node")
        wait_until((run_directory / "summary.json").exists, 180)
    owner = ucda.load_run(run_directory).summary.owners["node"]
    assert owner.share == 1
    assert owner.images_deleted
    run_id = StoredRun.open(run_directory).manifest.id
    assert (deployment.get_node("node").state_directory / run_id / "refined").is_dir()
    assert not list(root.glob("fed/flower/state.db*"))
