"""Operator actions and node outages during a run. The tests share a deployment and depend on their order."""

import json
import signal

from tests.support.fault_deployment import FAULT_SETTINGS, FRAME_COUNT
from tests.support.files import read_audit_log, write_edited_source
from tests.support.waiting import wait_until
from ucda.clients.state import OwnerState
from ucda.server.run.stored_run import StoredRun


def wait_for_exclusion_reason(deployment):
    """Wait for the run to finish with only the owner `ucda`, and return why `smp` was excluded."""
    deployment.wait_for_student_weights()
    owners = deployment.read_summary(deployment.run_name).owners
    assert (owners["ucda"].excluded, owners["ucda"].share) == (None, 1)
    assert "smp was excluded" in deployment.read_log("adapt")
    return owners["smp"].excluded


def test_adapt_detaches_on_sigint_and_rejoins_after_a_certificate_renewal(deployment, expected_weights):
    adapt_process = deployment.start_run("rejoined")
    deployment.wait_for_progress("Predicting")
    adapt_process.send_signal(signal.SIGINT)
    assert adapt_process.wait(10) != 0
    assert "The run continues" in deployment.read_log("adapt")
    deployment.run_ucda("federation", "renew", "fed")
    deployment.start_adapt_command()
    assert deployment.wait_for_student_weights() == expected_weights
    assert "Serving a renewed certificate" in deployment.read_log("up")


def test_sigint_withdraws_a_queued_run_before_any_owner_receives_it(deployment, expected_weights):
    deployment.start_run("active")
    deployment.wait_for_progress("Sending images")
    deployment.proxy.is_disconnected = True  # so that the active run cannot finish first
    queued_arguments = deployment.build_adapt_arguments("queued", deployment.frames, FAULT_SETTINGS)
    queued_process = deployment.start_ucda("queued", *queued_arguments)
    wait_until(lambda: "Waiting for the run in" in deployment.read_log("queued"))
    queued_process.send_signal(signal.SIGINT)
    assert queued_process.wait(30)
    assert "withdrawn" in deployment.read_log("queued")
    deployment.proxy.is_disconnected = False
    assert deployment.wait_for_student_weights() == expected_weights
    assert not deployment.federation.list_open_runs()
    audited_run_ids = {
        entry.get("run") for entry in read_audit_log(deployment.get_node("smp").state_directory)
    }
    assert deployment.run_id in audited_run_ids
    assert StoredRun.open(deployment.directory / "queued").manifest.id not in audited_run_ids


def test_flwr_stop_ends_a_run_and_the_same_command_resumes_it(deployment, expected_weights):
    adapt_process = deployment.start_run("stopped")
    deployment.wait_for_progress("Sending images")
    deployment.proxy.is_disconnected = True  # so that the run cannot finish before `flwr stop`
    flower_runs = json.loads(deployment.run_flwr("list", "--format", "json"))["runs"]
    deployment.run_flwr("stop", *(run["run-id"] for run in flower_runs if run["status"] == "running"))
    assert adapt_process.wait(60) == 1
    assert "stopped with `flwr stop`" in deployment.read_log("adapt")
    deployment.proxy.is_disconnected = False
    deployment.start_adapt_command()
    assert deployment.wait_for_student_weights() == expected_weights


def test_offline_owner_stops_the_run_until_the_quorum_is_lowered(deployment):
    adapt_process = deployment.start_run("offline", away_seconds=5)
    deployment.wait_for_progress("Refining")
    deployment.stop_process("smp")
    assert adapt_process.wait(120) == 1
    assert "leaves 1 of the 2 owners" in deployment.read_log("adapt")
    assert ["advance", "ucda", 10] in deployment.read_progress_events()
    deployment.set_owner_settings(minimum=1, away_seconds=5)
    deployment.start_adapt_command()
    assert "not connected" in wait_for_exclusion_reason(deployment)
    assert not deployment.read_summary("offline").owners["smp"].images_deleted


def test_owner_that_missed_the_close_request_deletes_its_frames_on_reconnection(deployment):
    state_directory = deployment.get_node("smp").state_directory
    assert list(state_directory.rglob("*.bin"))
    deployment.start_node("smp")
    wait_until(lambda: not deployment.federation.list_recalls())
    assert not list(state_directory.rglob("*.bin"))


def test_node_deletes_frames_after_keep_days(deployment, sources, jpeg):
    node = deployment.get_node("smp")
    OwnerState(node.state_directory).get_run("a" * 32).get_image_store(0)[0] = jpeg
    write_edited_source(sources["smp"], node.source_file, {"policy": {"keep_days": 1e-6}})
    wait_until(lambda: read_audit_log(node.state_directory)[-1].get("deleted") == "keep_days", 30)
    assert not list(node.state_directory.rglob("*.bin"))
    write_edited_source(sources["smp"], node.source_file, {})


def test_node_killed_during_an_upload_does_not_block_other_owners(deployment):
    proxy = deployment.proxy

    def kill_node_during_upload(_):
        if proxy.uploaded_bytes > initial_uploaded_bytes + 30_000:
            proxy.is_disconnected = True
            deployment.processes["smp"].kill()
            proxy.on_upload = lambda _: None

    deployment.start_run("upload", minimum=1, away_seconds=5)
    deployment.wait_for_progress("Predicting", require_advance=False)
    initial_uploaded_bytes = proxy.uploaded_bytes
    proxy.on_upload = kill_node_during_upload
    wait_until(lambda: len(list(deployment.run_directory.glob("logits/0/ucda/*.bin"))) == FRAME_COUNT, 30)
    reason = wait_for_exclusion_reason(deployment)
    deployment.stop_process("smp")
    proxy.is_disconnected = False
    assert "'predict'" in reason
    assert read_audit_log(deployment.get_node("smp").state_directory)[-1]["bytes_out"] > 50_000
    assert not list(deployment.run_directory.glob("logits/0/smp/*"))


def test_node_purge_excludes_the_owner_from_the_run(deployment):
    deployment.start_run("purged", minimum=1)
    deployment.wait_for_progress("Sending images")
    deployment.proxy.is_disconnected = True
    assert deployment.run_id in deployment.run_ucda("node", "purge", "smp").stdout
    deployment.proxy.is_disconnected = False
    assert "no longer has" in wait_for_exclusion_reason(deployment)
    assert not list(deployment.get_node("smp").state_directory.rglob("*.bin"))


def test_removed_owner_is_excluded_immediately_and_deletes_its_frames(deployment):
    deployment.start_run("removed", minimum=1)
    deployment.wait_for_progress("Predicting")
    deployment.federation.owner_registry.remove_owner("smp")
    assert "removed from the roster" in wait_for_exclusion_reason(deployment)
    wait_until(lambda: not list(deployment.get_node("smp").state_directory.rglob("*.bin")))
