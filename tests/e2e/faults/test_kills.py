"""One type of fault is injected into every stage of a run, which must still produce the expected weights."""

import time
from contextlib import contextmanager
from functools import partial

import pytest

from tests.support.fault_deployment import FAULT_SETTINGS
from tests.support.files import read_audit_log
from tests.support.waiting import wait_until

STAGES = [  # the stage's name, the title of its progress bar, and a stage that must have finished
    ("meet", "Querying owners", None),
    ("send images", "Sending images", None),
    ("predict 0", "Predicting", None),
    ("fuse 0", "Fusing", None),
    ("send supervision 1", "Sending supervision", None),
    ("refine 1", "Refining", None),
    ("predict 1", "Predicting", "refine 1"),
    ("close", "Closing", None),
    ("distil", "Distilling", None),
]


@contextmanager
def kill_child_process(parent_name, command_substring, deployment):
    """The parent process restarts the child."""
    wait_until(lambda: deployment.find_child_process(parent_name, command_substring)).kill()
    yield


@contextmanager
def kill_and_restart_node(deployment):
    deployment.processes["smp"].kill()
    yield
    deployment.processes["smp"].wait()
    deployment.start_node("smp")


@contextmanager
def disconnect_proxy(deployment):
    deployment.proxy.is_disconnected = True
    yield
    time.sleep(5)
    deployment.proxy.is_disconnected = False


FAULT_INJECTORS = {
    "node": kill_and_restart_node,
    "executor": partial(kill_child_process, "smp", "ucda.clients.node.executor"),
    "serverapp": partial(kill_child_process, "up", "flwr-serverapp"),
    "superlink": partial(kill_child_process, "up", "ucda.server.federation.superlink"),
    "connection": disconnect_proxy,
}


@pytest.mark.parametrize("component", FAULT_INJECTORS)
def test_run_recovers_from_a_fault_in_every_stage(deployment, expected_weights, component):
    deployment.start_run(component)
    for stage, title, after_stage in STAGES:
        deployment.wait_for_progress(title, after_stage, require_advance=stage not in ("meet", "close"))
        with FAULT_INJECTORS[component](deployment):
            assert stage not in deployment.read_finished_stages(), f"'{stage}' finished before the fault"
    assert deployment.wait_for_student_weights() == expected_weights
    owners = deployment.read_summary(component).owners
    assert [(owner.excluded, owner.images_deleted) for owner in owners.values()] == [(None, True)] * 2

    # An owner audits the steps of each checkpoint interval that it completes, and must repeat no interval.
    refine_steps = FAULT_SETTINGS["refine"]["steps"]
    interval_steps = FAULT_SETTINGS["checkpoint_steps"]
    run_id = deployment.run_id
    for name in owners:
        audit_entries = read_audit_log(deployment.get_node(name).state_directory)
        audited_steps = sum(entry.get("steps", 0) for entry in audit_entries if entry.get("run") == run_id)
        assert refine_steps - interval_steps <= audited_steps <= refine_steps
    events = deployment.read_progress_events()
    start_index = next(index for index, event in enumerate(events) if event[:2] == ["open", "Distilling"])
    repeated_steps = events[start_index:].count(["advance", "", 1]) - FAULT_SETTINGS["distil"]["steps"]
    assert 0 <= repeated_steps <= interval_steps


def test_run_resumes_unattended_after_the_federation_and_adapt_are_killed(deployment, expected_weights):
    deployment.start_run("coordinator")
    deployment.wait_for_progress("Refining")
    deployment.processes["adapt"].kill()
    deployment.processes["up"].kill()
    deployment.processes["up"].wait()
    time.sleep(70)  # longer than every session timeout in Flower
    deployment.start_federation()
    wait_until((deployment.run_directory / "summary.json").exists, 180)
    deployment.start_adapt_command()
    assert deployment.wait_for_student_weights() == expected_weights
