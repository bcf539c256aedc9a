"""Owners' decisions during a run, with restarts and outages."""

import json

import pytest

from tests.support.fault_deployment import FRAME_COUNT
from tests.support.files import write_edited_source
from tests.support.waiting import wait_until
from ucda.clients.node.status import read_status


@pytest.fixture
def node(deployment, sources):
    """The node `smp`, whose policy is reset afterwards."""
    node = deployment.get_node("smp")
    yield node
    write_edited_source(sources["smp"], node.source_file, {})


def list_stored_frames(deployment, name):
    return list(deployment.get_node(name).state_directory.rglob("*.bin"))


def test_run_waits_for_approval_across_restarts(deployment, node, sources, expected_weights):
    write_edited_source(sources["smp"], node.source_file, {"policy": {"approve": True}})
    deployment.start_run("approved")
    wait_until(lambda: "has not approved" in deployment.read_log("adapt"), 120)
    for name in ("smp", "up"):
        deployment.processes[name].kill()
        deployment.stop_process(name)
    deployment.start_federation()
    deployment.start_node("smp")
    deployment.wait_until_healthy("smp", "ucda")

    def read_waiting_causes():
        status = json.loads(deployment.run_ucda("federation", "status", "fed", "--json").stdout)
        return status["runs"][0]["waiting_for"]

    wait_until(lambda: read_waiting_causes() == {"smp": "it has not approved the run"}, 120)
    (run,) = read_status(node).runs
    assert (run.phase, run.proposal.images) == ("awaiting approval", FRAME_COUNT)
    assert not list_stored_frames(deployment, "smp")
    deployment.run_ucda("node", "approve", "smp", run.id)
    assert deployment.wait_for_student_weights() == expected_weights


def test_owner_that_declines_halfway_is_excluded_and_holds_no_frame(deployment):
    deployment.start_run("declined", minimum=1)
    deployment.wait_for_progress("Predicting")
    deployment.proxy.is_disconnected = True  # so that the run cannot finish first
    deployment.run_ucda("node", "decline", "smp", deployment.run_id)
    assert not list_stored_frames(deployment, "smp")
    deployment.proxy.is_disconnected = False
    deployment.wait_for_student_weights()
    owner = deployment.read_summary("declined").owners["smp"]
    assert "declined" in owner.excluded and owner.share == 0


def test_owner_that_is_away_during_a_cancel_deletes_its_frames_on_its_return(deployment):
    adapt_process = deployment.start_run("cancelled")
    deployment.wait_for_progress("Predicting")
    deployment.stop_process("smp")
    deployment.run_ucda("federation", "cancel", "fed", "cancelled")
    assert adapt_process.wait(60) == 1
    wait_until(
        lambda: [list(names) for names in deployment.federation.list_recalls().values()] == [["smp"]], 120
    )
    assert list_stored_frames(deployment, "smp") and not list_stored_frames(deployment, "ucda")
    deployment.start_node("smp")
    wait_until(lambda: not deployment.federation.list_recalls(), 120)
    assert not list_stored_frames(deployment, "smp")
