"""The `federation`, `node` and `check` commands, on a federation and a node that are not running."""

import os
import shutil
import socket
import ssl
from datetime import timedelta
from unittest.mock import Mock

import pytest
from flwr.app import Context, RecordDict

from tests.support.files import read_files, write_edited_source, write_toml
from tests.support.proxy import reserve_closed_port
from ucda.clients.node.directory import Node
from ucda.clients.node.service import _delete_expired_images
from ucda.clients.policy import Policy
from ucda.clients.source import read_owner_config
from ucda.common.config import read_toml
from ucda.common.errors import UserError
from ucda.common.models.device import CPU_FLOAT32
from ucda.common.protocol import keys
from ucda.common.protocol.invitation import Address, Invitation
from ucda.common.supervisor import find_free_port
from ucda.server import app as server_app
from ucda.server.federation import submission
from ucda.server.federation.directory import DIRECTORY_VARIABLE, Federation
from ucda.server.federation.gateway import build_nginx_command
from ucda.simulation.local_grid import LocalGrid

NODE_INIT_COMMAND = "node init node --invitation fed/invitation.toml"
ADAPT_COMMAND = "adapt --out run --images . --classes camvid11"


@pytest.fixture
def federation(run_cli, tmp_path, sources, monkeypatch):
    """The federation ./fed, which is not running. The node ./node is registered in it as `acme`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    assert run_cli("federation", "init", "fed", "--address", f"localhost:{find_free_port()}")[0] == 0
    assert run_cli(*NODE_INIT_COMMAND.split(), "--source", sources["ucda"])[0] == 0
    assert run_cli("federation", "add", "fed", "acme", "node/owner.pub")[0] == 0
    return Federation(tmp_path / "fed")


@pytest.fixture
def closed_port():
    with reserve_closed_port() as port:
        yield port


@pytest.fixture
def submitted_arguments(federation, run_cli, images, tmp_path, monkeypatch):
    """The arguments of an `adapt` command that has queued ./run. `Federation.is_running` is patched."""
    settings = {"student": {"enabled": False}, "guide": {"enabled": False}}
    config_file = write_toml(tmp_path / "config.toml", settings)
    arguments = ["adapt", "--out", "run", "--images", images, "--classes", "camvid11"]
    arguments += [
        "--config",
        config_file,
        "--federation",
        "fed",
        "--share-images",
        "--no-blur",
        "--device",
        "cpu-float32",
    ]
    monkeypatch.setattr(Federation, "is_running", True)
    with monkeypatch.context() as patch:
        patch.setattr(submission, "follow_run", Mock(side_effect=UserError("detached")))
        assert "detached" in run_cli(*arguments)[0]
    return arguments


def run_server_app(federation, run_id, monkeypatch):
    monkeypatch.setenv(DIRECTORY_VARIABLE, str(federation.directory))
    server_app.app(LocalGrid([]), Context(1, 1, {}, RecordDict(), {"run": run_id}))


def test_secrets_have_private_permissions_and_shared_files_contain_no_private_key(federation, tmp_path):
    secret_paths = [*tmp_path.rglob("*.key"), *tmp_path.rglob("*.secret")]
    secret_paths += [tmp_path / "node", tmp_path / "fed"]
    assert len(secret_paths) == 8
    assert not [path for path in secret_paths if path.stat().st_mode & 0o077]
    for path in (federation.invitation_file, tmp_path / "node/owner.pub"):
        assert b"PRIVATE" not in path.read_bytes()


def test_invitation_and_public_key_accept_bom_and_crlf(federation, tmp_path):
    public_key_file = tmp_path / "node" / "owner.pub"
    for path in (federation.invitation_file, public_key_file):
        path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert Invitation.read(federation.invitation_file) == federation.invitation
    assert keys.read_public_key(public_key_file) == federation.owner_registry.read_keys()["acme"]


def test_repeated_node_init_keeps_the_key_der_certificate_proxy_and_device(
    federation, run_cli, tmp_path, sources, closed_port
):
    fingerprint = Node(tmp_path / "node").fingerprint
    pem = federation.certificates.server_certificate_file.read_text()
    (tmp_path / "proxy.cer").write_bytes(ssl.PEM_cert_to_DER_cert(pem))
    arguments = [*NODE_INIT_COMMAND.split(), "--source", sources["smp"]]
    proxy_options = ["--extra-ca", "proxy.cer", "--proxy", f"http://me:hunter2@127.0.0.1:{closed_port}"]
    assert run_cli(*arguments, *proxy_options, "--device", "cpu-float32")[0] == 0
    assert run_cli(*arguments)[0] == 0

    node = Node(tmp_path / "node")
    assert (node.fingerprint, node.source_file, node.settings.extra_ca) == (fingerprint, sources["smp"], pem)
    assert node.settings.device == "cpu-float32"
    context = Context(1, 1, read_toml(node.flower_config_file), RecordDict(), {})
    assert read_owner_config(context).device == "cpu-float32"
    stdout = run_cli("check", "node")[1]
    assert "PROBLEM  proxy" in stdout
    assert "hunter2" not in stdout


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("federation init fed --address localhost:1", "is not empty"),
        ("federation init new --address 0.0.0.0:443", "Owners cannot connect"),
        ("federation add node x node/owner.pub", "not a federation directory"),
        ("federation add fed x node/owner.key", "a private key"),
        ("federation add fed x fed/invitation.toml", "not a public key"),
        ("federation add fed x node/owner.pub", "already on the roster, as 'acme'"),
        ("federation add fed ACME other.pub", "with another key"),
        ("federation add fed ../x other.pub", "cannot be an owner's name"),
        ("federation remove fed acne", "Did you mean 'acme'"),
        ("federation cancel fed node", "neither the directory nor the id of a run"),
        ("node init new --invitation node/owner.pub --source s.toml", "not valid TOML"),
        ("node init new --invitation truncated.toml --source s.toml", "not a complete certificate"),
        ("node init new --invitation fed/invitation.toml --source missing.toml", "missing.toml: cannot read"),
        ("node init new --invitation fed/invitation.toml --source typo.toml", "Did you mean 'keep_days'"),
        ("node init fed --invitation fed/invitation.toml --source s.toml", "is not empty"),
        (f"{NODE_INIT_COMMAND} --source s.toml --extra-ca s.toml", "not a certificate"),
        (f"{NODE_INIT_COMMAND} --source s.toml --proxy socks4://a", "proxy"),
        ("node run node --app clients.sauce", "no such module"),
        ("node run node --device nonsense", "The device is 'nonsense'"),
        ("node pause fed", "not a node directory"),
        ("check .", "neither a node nor a federation directory"),
        (ADAPT_COMMAND, "either sources (--source)"),
        (f"{ADAPT_COMMAND} --federation fed --source s.toml", "either sources (--source)"),
        (f"{ADAPT_COMMAND} --federation fed", "Add --share-images"),
    ],
)
def test_invalid_command_reports_its_cause_and_modifies_no_file(
    federation, run_cli, tmp_path, sources, command, expected_message
):
    invitation = federation.invitation
    (tmp_path / "other.pub").write_text(keys.format_public_key(keys.generate_key().public_key()))
    write_toml(
        tmp_path / "truncated.toml", invitation.model_dump() | {"authority": invitation.authority[:99]}
    )
    write_edited_source(sources["ucda"], tmp_path / "s.toml", {})
    write_edited_source(sources["ucda"], tmp_path / "typo.toml", {"policy": {"keep_day": 1}})
    files_before = read_files(tmp_path)
    assert expected_message in run_cli(*command.split())[0]
    assert read_files(tmp_path) == files_before


def test_check_reports_every_problem_with_its_fix(federation, run_cli, tmp_path, sources):
    federation.key_file.chmod(0o644)
    federation.certificates.issue_server("localhost", timedelta(days=-1))
    with socket.create_server(("127.0.0.1", Address.parse(federation.settings.listen).port)):
        exit_code, stdout, _ = run_cli("check", "fed")
    assert exit_code == 1
    assert all(fix in stdout for fix in ("chmod 600", "federation renew", "Free that port", "federation up"))

    write_toml(tmp_path / "two-classes.toml", {"classes": ["sky", "road"]})
    stdout = run_cli("check", "node", "--classes", "two-classes.toml")[1]
    assert "PROBLEM  reachability  No response" in stdout
    assert "PROBLEM  classes" in stdout
    assert run_cli("check", sources["smp"], "--classes", "camvid11")[0] == 0
    invalid_source = write_edited_source(
        sources["smp"], tmp_path / "s.toml", {"model": {"weights": "missing"}}
    )
    assert "PROBLEM  model" in run_cli("check", invalid_source)[1]
    assert run_cli("node", "status", "node")[0] == 1


def test_dry_run_requires_no_consent_and_queues_no_run(federation, run_cli, images, tmp_path):
    config_file = write_toml(tmp_path / "config.toml", {"student": {"enabled": False}})
    options = ["--images", images, "--classes", "camvid11", "--config", config_file]
    assert run_cli("adapt", "--out", "run", *options, "--federation", "fed", "--dry-run")[0] == 0
    assert Node(tmp_path / "node").fingerprint in (tmp_path / "run/dry-run/plan.json").read_text()
    assert not federation.list_open_runs()


def test_server_app_rejects_a_run_directory_with_another_run_id(federation, finished_run, monkeypatch):
    run_id = "0" * 32
    queued_run = federation.get_queued_run(run_id)
    queued_run.submit(finished_run)
    with pytest.raises(UserError):
        run_server_app(federation, run_id, monkeypatch)
    assert f"expected the submitted run id {run_id}" in queued_run.outcome


def test_server_app_uses_the_submitted_device(federation, submitted_arguments, monkeypatch):
    (queued_run,) = federation.list_open_runs()
    assert queued_run.device_name == "cpu-float32"
    execute_run = Mock()
    monkeypatch.setattr(server_app, "execute_run", execute_run)
    run_server_app(federation, queued_run.directory.name, monkeypatch)
    # Identity, because "auto" selects an equal device on a CPU without bfloat16.
    assert execute_run.call_args.args[3] is CPU_FLOAT32


def test_unsupported_proxy_scheme_is_reported(federation, run_cli, monkeypatch, closed_port):
    monkeypatch.delenv("no_proxy")
    monkeypatch.delenv("NO_PROXY", raising=False)
    monkeypatch.setenv("https_proxy", f"socks4://127.0.0.1:{closed_port}")
    assert "HTTPS_PROXY has the scheme 'socks4'" in run_cli("node", "run", "node")[0]
    assert "PROBLEM  proxy" in run_cli("check", "node")[1]


def test_nginx_command_uses_only_options_of_nginx_1_18(federation):
    command = build_nginx_command(federation, "127.0.0.1:1")
    assert {argument for argument in command if argument.startswith("-")} == {"-p", "-c"}


def test_node_deletes_expired_images_and_reports_status_with_corrupt_state_files(
    federation, run_cli, tmp_path
):
    node = Node(tmp_path / "node")
    image_path = node.state_directory / ("a" * 32) / "work" / "target" / "000000.bin"
    image_path.parent.mkdir(parents=True)
    image_path.touch()
    os.utime(image_path, (0, 0))
    for path in (node.state_directory / "usage.json", node.directory / "health.json"):
        path.write_text("{")
    _delete_expired_images(node, Policy())
    assert not image_path.exists()
    exit_code, stdout, _ = run_cli("node", "status", "node")
    assert exit_code == 1
    assert "usage.json: damaged" in stdout


@pytest.mark.parametrize("reference_type", ["directory", "id", "deleted directory"])
def test_cancel_ends_the_run_and_recalls_its_frames(
    federation, run_cli, submitted_arguments, tmp_path, reference_type
):
    (queued_run,) = federation.list_open_runs()
    run_id = queued_run.directory.name
    if reference_type == "deleted directory":
        shutil.rmtree(tmp_path / "run")
    exit_code, stdout, _ = run_cli("federation", "cancel", "fed", run_id if reference_type == "id" else "run")
    assert exit_code == 0
    assert "Yet to delete its frames: acme" in stdout
    assert not federation.list_open_runs()
    assert list(federation.list_recalls()[run_id]) == ["acme"]
    if reference_type != "deleted directory":
        assert "was cancelled" in run_cli(*submitted_arguments)[0]


def test_owner_that_is_removed_and_added_again_still_gets_the_recall(
    federation, run_cli, submitted_arguments
):
    assert run_cli("federation", "remove", "fed", "acme")[0] == 0
    assert not federation.list_recalls()
    assert run_cli("federation", "add", "fed", "renamed", "node/owner.pub")[0] == 0
    assert [list(owners) for owners in federation.list_recalls().values()] == [["renamed"]]


def test_check_reports_nginx_without_the_limit_conn_module(federation, run_cli, tmp_path, monkeypatch):
    mock_nginx = tmp_path / "nginx"
    mock_nginx.write_text("#!/bin/sh\necho 'configure arguments: --without-http_limit_conn_module' >&2\n")
    mock_nginx.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "apt-get install nginx-core" in run_cli("check", "fed")[1]
