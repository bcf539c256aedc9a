"""A federation of real processes: the documented workflow, then its access checks and fault handling.

The tests share one deployment, and depend on their order.
"""

import http.client
import json
import ssl
from dataclasses import replace
from datetime import timedelta

import httpx
import pytest
import tomli_w
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto import control_pb2, fleet_pb2
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.date import now
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES
from flwr.supernode import node_auth_http_interceptor

from tests.support.constants import QUICK_SETTINGS, STUDENT_WEIGHTS
from tests.support.deployment import Deployment, list_running_processes
from tests.support.files import read_audit_log, read_files, write_edited_source
from tests.support.flower_messages import build_message, build_push
from tests.support.proxy import Proxy, reserve_closed_port
from tests.support.waiting import wait_until
from ucda.clients.node.connection import ConnectionCheckError, FleetClient, probe_coordinator
from ucda.clients.node.status import find_health_problem
from ucda.clients.state import OwnerState
from ucda.common.config import merge_tables
from ucda.common.protocol import keys, messages
from ucda.common.supervisor import find_free_port
from ucda.server.federation.control import ControlClient, read_connection
from ucda.server.federation.gateway import find_nginx

ONE_ROUND_SETTINGS = merge_tables(QUICK_SETTINGS, {"rounds": 1})
ZERO_ROUND_SETTINGS = merge_tables(QUICK_SETTINGS, {"rounds": 0})

CUSTOM_SERVER_APP = """
import json
from contextlib import suppress
from pathlib import Path
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import ServerApp
from flwr.supercore.inflatable.inflatable_utils import ObjectPushError
from ucda.common.protocol import messages
from ucda.common.protocol.generated import federation_pb2 as pb

app = ServerApp()

@app.main()
def main(grid, context):
    unsigned = pb.SignedRequest(request=pb.Request(protocol_version=1, describe={}).SerializeToString())
    requests = [(unsigned.SerializeToString(), "query"), (bytes(200 * 2**20), "query"), (b"weights", "train")]
    oversized_content = RecordDict({str(index): ConfigRecord({"index": index}) for index in range(50)})
    with suppress(ObjectPushError):  # the node may discard it during the upload
        grid.push_messages([Message(oversized_content, NODE_ID, "query")])  # it must not block the later ones
    failures = []
    for data, message_type in requests:
        request = Message(messages.pack_record(data), NODE_ID, message_type)
        (reply,) = grid.send_and_receive([request], timeout=60)
        expiry_times = [item.metadata.created_at + item.metadata.ttl for item in (request, reply)]
        if expiry_times[1] > expiry_times[0] + 0.001:
            failures.append("The reply outlives its request.")
        if reply.has_error():
            failures.append(reply.error.reason)
        else:
            failure = pb.Reply.FromString(messages.unpack_record(reply.content)).failure
            failures.append(pb.Failure.Code.Name(failure.code))
    Path(OUTPUT_FILE).write_text(json.dumps(failures))
"""


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, sources):
    """`smp` connects directly. `ucda` is a frozen teacher, behind a SOCKS proxy that inspects TLS."""
    find_nginx()
    with Deployment(tmp_path_factory.mktemp("deployment")) as deployment:
        ca_file = deployment.federation.certificates.authority_certificate_file
        proxy = Proxy(deployment.directory / "proxy", deployment.port, ca_file)
        deployment.proxy = proxy
        frozen_source_file = write_edited_source(
            sources["ucda"], deployment.directory / "frozen.toml", {"policy": {"refine": False}}
        )
        deployment.setup_stdout += deployment.add_owner("smp", sources["smp"])
        deployment.add_owner("ucda", frozen_source_file, "--extra-ca", proxy.ca_file)
        deployment.metrics_addresses = [f"127.0.0.1:{find_free_port()}" for _ in range(2)]
        deployment.start_federation("--metrics", deployment.metrics_addresses[0])
        deployment.start_node("smp", "--metrics", deployment.metrics_addresses[1])
        deployment.start_node("ucda", HTTPS_PROXY=proxy.socks_url, HTTP_PROXY=proxy.url)
        deployment.wait_until_healthy("smp", "ucda")
        yield deployment


@pytest.fixture
def route(deployment, monkeypatch):
    """The route of the node `smp`."""
    monkeypatch.setenv("no_proxy", "*")
    return deployment.get_node("smp").build_route()


def get_probe_error_topic(route):
    with pytest.raises(ConnectionCheckError) as error:
        probe_coordinator(route)
    return error.value.topic


def list_stored_frames(deployment, node_name):
    return list(deployment.get_node(node_name).state_directory.glob("*/work/target/*.bin"))


def list_recalled_owners(deployment):
    """Return the owner names of each pending recall."""
    return [list(owners) for owners in deployment.federation.list_recalls().values()]


def test_deployed_run_produces_the_same_weights_as_local_simulation(deployment, run_quick_adaptation):
    deployed_run = run_quick_adaptation(
        federation=deployment.federation.directory,
        share_images=True,
        blur=False,
        settings=ONE_ROUND_SETTINGS,
        output_directory=deployment.directory / "run",
    )
    source_files = [deployment.get_node(name).source_file for name in ("smp", "ucda")]
    local_run = run_quick_adaptation(sources=source_files, settings=ONE_ROUND_SETTINGS)
    expected_weights = (local_run.directory / STUDENT_WEIGHTS).read_bytes()
    assert (deployed_run.directory / STUDENT_WEIGHTS).read_bytes() == expected_weights
    summary = deployed_run.summary
    assert deployment.proxy.uploaded_bytes > summary.owners["ucda"].bytes_up > 0
    assert deployment.setup_stdout.count(deployment.federation.invitation.fingerprint) == 2
    assert deployment.setup_stdout.count(deployment.get_node("smp").fingerprint) == 2

    state_directory = deployment.get_node("smp").state_directory
    assert not list(state_directory.rglob("*.bin"))
    assert len(list(state_directory.glob("*/refined/source.toml"))) == 1
    audited_bytes = sum(entry.get("bytes_out", 0) for entry in read_audit_log(state_directory))
    assert audited_bytes == summary.owners["smp"].bytes_up
    assert "4 images, deleted; 4 steps" in deployment.run_ucda("node", "status", "smp").stdout


def test_metrics_show_the_owners_and_their_budgets(deployment):
    federation_text, node_text = (
        httpx.get(f"http://{address}/metrics", trust_env=False, timeout=30).text
        for address in deployment.metrics_addresses
    )
    assert 'ucda_owner_connected{owner="smp"} 1.0' in federation_text
    assert 'ucda_owner_images_left{owner="smp"} 19996.0' in federation_text
    assert "ucda_node_images_left 19996.0" in node_text and 'ucda_node_runs{phase="closed"} 1.0' in node_text
    assert str(deployment.directory) not in federation_text + node_text


def test_no_frame_is_stored_in_the_federation_directory(deployment):
    frames = read_files(deployment.directory / "run" / "images").values()
    stored_files = read_files(deployment.federation.directory).values()
    assert len(frames) == 4
    assert not [frame for frame in frames if any(frame[-200:] in data for data in stored_files)]


def test_control_api_on_loopback_requires_the_token(deployment):
    federation = deployment.federation
    address = read_connection(federation).address
    tls_context = ssl.create_default_context(cafile=federation.certificates.authority_certificate_file)
    paths = [path for _, path in PROTOBUF_REQUEST_TYPES if path.startswith("/v1/control/")]
    assert "/v1/control/start-run" in paths
    with httpx.Client(verify=tls_context, trust_env=False) as client:
        for credentials in ({}, {"authorization": "Bearer None"}):
            headers = {"content-type": "application/protobuf"} | credentials
            status_codes = {
                path: client.post(f"https://{address}{path}", headers=headers).status_code for path in paths
            }
            assert status_codes["/v1/control/start-run"] == 401
            accepted_paths = [path for path, status_code in status_codes.items() if status_code < 400]
            assert accepted_paths == ["/v1/control/get-login-details"]
    assert not (federation.flower_home / "credentials.yaml").stat().st_mode & 0o077


def test_flwr_list_and_flwr_log_work_on_loopback(deployment):
    (flower_run,) = json.loads(deployment.run_flwr("list", "--format", "json"))["runs"]
    assert "Refining 1/1: smp 4/4" in deployment.run_flwr("log", flower_run["run-id"], "--show")


def test_check_passes_for_a_running_federation_and_node(deployment, run_cli, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    topics_by_directory = {
        "fed": ["nginx", "certificate", "owner"],
        "smp": ["clock", "key", "versions", "model", "classes"],
    }
    for directory_name, topics in topics_by_directory.items():
        exit_code, stdout, _ = run_cli(
            "check", deployment.directory / directory_name, "--classes", "camvid11"
        )
        assert exit_code == 0
        assert all(f"ok       {topic}" in stdout for topic in topics)


def test_probe_reports_an_unknown_key_an_untrusted_certificate_and_an_unreachable_proxy(deployment, route):
    unregistered_route = replace(route, key=keys.generate_key())
    assert get_probe_error_topic(unregistered_route) == "key"
    public_key = public_key_to_bytes(unregistered_route.key.public_key())
    with FleetClient(unregistered_route) as client, pytest.raises(httpx.HTTPStatusError, match="404"):
        client.RegisterNode(fleet_pb2.RegisterNodeFleetRequest(public_key=public_key))

    proxy = deployment.proxy
    proxy_ca = proxy.ca_file.read_text()
    assert get_probe_error_topic(replace(route, root_certificates=proxy_ca)) == "certificate"
    assert get_probe_error_topic(replace(route, configured_proxy=proxy.url)) == "certificate"
    assert probe_coordinator(replace(route, root_certificates=proxy_ca, configured_proxy=proxy.url))
    with reserve_closed_port() as port:
        assert get_probe_error_topic(replace(route, configured_proxy=f"127.0.0.1:{port}")) == "proxy"


def test_probe_reports_clock_skew_and_a_protocol_version_mismatch(route, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(node_auth_http_interceptor, "now", lambda: now() + timedelta(seconds=30))
        assert get_probe_error_topic(route) == "clock"
    monkeypatch.setattr(messages, "VERSION", 99)
    assert get_probe_error_topic(route) == "versions"


def test_public_port_does_not_expose_the_control_api(deployment, route):
    root_certificates = route.root_certificates
    public_client = ControlHttpClient.from_server_address(
        route.address, False, root_certificates.encode(), []
    )
    with pytest.raises(httpx.HTTPStatusError, match="404") as error:
        public_client.ListNodes(control_pb2.ListNodesRequest())
    assert len(ControlClient(deployment.federation).list_nodes()) == 2  # the same call, on loopback

    control_path = error.value.request.url.path
    fleet_path = "/v1/fleet/pull-messages"
    for path in (
        f"{fleet_path}/../../..{control_path}",
        f"{fleet_path}/%2e%2e/%2e%2e/%2e%2e{control_path}",
        f"/{control_path}",
        "/docs",
        "/health",
    ):
        tls_context = ssl.create_default_context(cadata=root_certificates)
        connection = http.client.HTTPSConnection("localhost", deployment.port, context=tls_context)
        connection.request("POST", path, b"", {"content-type": "application/protobuf"})
        response = connection.getresponse()
        assert (response.status, b"nginx" in response.read()) == (404, True)


def test_node_never_runs_the_client_app_of_a_bundle(deployment, tmp_path):
    control = ControlClient(deployment.federation)
    node = deployment.get_node("smp")
    node_id = control.list_nodes()[node.fingerprint].node_id
    marker_file = tmp_path / "executed"
    output_file = tmp_path / "failures.json"
    components = {"serverapp": "custom_server:app", "clientapp": "clients.source:app"}
    app_table = {"publisher": "test", "components": components, "config": {"run": ""}}
    files = {
        "pyproject.toml": tomli_w.dumps(
            {"project": {"name": "custom", "version": "1.0.0"}, "tool": {"flwr": {"app": app_table}}}
        ),
        "custom_server.py": f"NODE_ID = {node_id}\nOUTPUT_FILE = {str(output_file)!r}\n{CUSTOM_SERVER_APP}",
        "clients/source.py": f"open({str(marker_file)!r}, 'w')\napp = None",
    }
    control.start_run("", build_fab_from_files({name: text.encode() for name, text in files.items()})[0])
    wait_until(lambda: output_file.exists() and output_file.read_text())
    assert json.loads(output_file.read_text()) == ["UNSIGNED", "BAD_REQUEST", "The app failed."]
    assert any("size bound" in entry.get("cause", "") for entry in read_audit_log(node.state_directory))
    assert not marker_file.exists()
    assert not list(node.directory.rglob("*.py"))


def test_stalled_and_misconfigured_owners_are_excluded_and_no_private_data_leaks(
    deployment, images, sources, route
):
    """`stalled` pushes an unsolicited reply, and never completes the upload of the requested one."""
    federation = deployment.federation
    stalled_route = replace(route, key=keys.generate_key())
    public_key = stalled_route.key.public_key()
    federation.owner_registry.add_owner("stalled", public_key)
    source_file = deployment.get_node("ucda").source_file
    original_source_text = source_file.read_text()
    write_edited_source(sources["ucda"], source_file, {"model": {"weights": "/secret-directory/weights"}})
    wait_until(lambda: keys.compute_fingerprint(public_key) in ControlClient(federation).list_nodes())
    with FleetClient(stalled_route) as client:
        node_id = client.ActivateNode(
            fleet_pb2.ActivateNodeRequest(public_key=public_key_to_bytes(public_key), heartbeat_interval=600)
        ).node_id
        settings = merge_tables(ZERO_ROUND_SETTINGS, {"owners": {"minimum": 1, "reply_seconds": 8}})
        arguments = deployment.build_adapt_arguments("exclusion-run", images, settings)
        adapt_process = deployment.start_ucda("adapt", *arguments)
        pull_request = fleet_pb2.PullMessagesRequest(node={"node_id": node_id})
        (request,) = wait_until(lambda: client.PullMessages(pull_request).messages_list)
        run_id = request.metadata.run_id
        for sender_id, reply_to_id in ((SUPERLINK_NODE_ID, ""), (node_id, request.metadata.message_id)):
            message = build_message(run_id, sender_id, SUPERLINK_NODE_ID, reply_to_id, b"from %d" % sender_id)
            push_request = build_push(node_id, message)
            assert bool(client.PushMessages(push_request).objects_to_push) == bool(reply_to_id)
        wait_until(lambda: "Excluding stalled" in deployment.read_log("adapt"))
        # The run would otherwise wait for this node's Close request to time out.
        client.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=node_id))
        assert adapt_process.wait(120) == 0, deployment.read_log("adapt")
    assert list_recalled_owners(deployment) == [["stalled"]]
    source_file.write_text(original_source_text)
    federation.owner_registry.remove_owner("stalled")

    owners = deployment.read_summary("exclusion-run").owners
    assert "no reply within 8 s" in owners["stalled"].excluded
    assert "did not load" in owners["ucda"].excluded
    assert owners["smp"].share == 1
    assert not owners["stalled"].images_deleted

    assert "secret-directory" in deployment.read_log("ucda")
    weights = (sources["smp"].parent / "fpn" / "model.safetensors").read_bytes()
    private_values = [
        b"secret-directory",
        sources["smp"].parent.name.encode(),
        deployment.get_node("smp").key_file.read_bytes(),
        *(weights[offset : offset + 32] for offset in range(len(weights) // 2, len(weights), 50_000)),
    ]
    coordinator_data = [deployment.read_log(name).encode() for name in ("up", "adapt")]
    for directory_name in ("fed", "run", "exclusion-run"):
        coordinator_data += read_files(deployment.directory / directory_name).values()
    assert not [
        value
        for value in private_values
        if len(set(value)) > 6 and any(value in data for data in coordinator_data)
    ]


def test_cancel_recalls_the_frames_of_an_active_run(deployment, images):
    federation = deployment.federation
    long_settings = merge_tables(ONE_ROUND_SETTINGS, {"refine": {"steps": 20_000}})
    active_arguments = deployment.build_adapt_arguments("active-run", images, long_settings)
    active_process = deployment.start_ucda("active", *active_arguments)
    wait_until(lambda: all(len(list_stored_frames(deployment, name)) == 4 for name in ("smp", "ucda")))
    deployment.proxy.is_disconnected = True
    cancel_process = deployment.start_ucda("cancel", "federation", "cancel", "fed", "active-run")
    assert active_process.wait(60) == 1
    assert "cancelled" in deployment.read_log("active")
    wait_until(lambda: list_recalled_owners(deployment) == [["ucda"]])
    assert not list_stored_frames(deployment, "smp")
    assert list_stored_frames(deployment, "ucda")
    assert "has yet to be deleted by ucda" in deployment.run_ucda("federation", "status", "fed").stdout
    deployment.proxy.is_disconnected = False
    wait_until(lambda: not federation.list_recalls())
    assert not list_stored_frames(deployment, "ucda")
    assert cancel_process.wait(60) == 0
    assert not federation.list_open_runs()


def test_removed_node_deletes_its_frames_and_is_rejected_until_it_is_added_again(deployment, jpeg):
    node = deployment.get_node("ucda")
    OwnerState(node.state_directory).get_run("a" * 32).get_image_store(0)[0] = jpeg
    deployment.run_ucda("federation", "remove", "fed", "ucda")
    wait_until(lambda: "refuses this node's key" in find_health_problem(node))
    assert not list_stored_frames(deployment, "ucda")
    assert read_audit_log(node.state_directory)[-1]["deleted"] == "removed"
    assert deployment.run_ucda("node", "status", "ucda", check=False).returncode == 1
    deployment.run_ucda("federation", "add", "fed", "ucda", "ucda/owner.pub")
    deployment.wait_until_healthy("ucda")


def test_node_leaks_no_process_after_sigterm_or_sigkill(deployment):
    assert deployment.find_child_process("smp", "ucda.clients.node.executor")
    assert deployment.find_child_process("smp", "ucda.clients.node.supernode")
    assert deployment.stop_process("smp") == []
    child_processes = deployment.processes["ucda"].children(recursive=True)
    deployment.processes["ucda"].kill()
    wait_until(lambda: not list_running_processes(child_processes), 10)


def test_federation_leaks_no_process_after_sigterm(deployment):
    assert deployment.find_child_process("up", "nginx")
    assert deployment.find_child_process("up", "ucda.server.federation.superlink")
    assert deployment.stop_process("up") == []
