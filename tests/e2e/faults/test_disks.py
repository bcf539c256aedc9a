"""A real filesystem runs out of space during a run."""

import pytest

from tests.support.fault_deployment import FaultDeployment, mount_small_disk
from tests.support.waiting import wait_until


@pytest.mark.parametrize("title", ["Predicting", "Distilling"])
def test_full_run_disk_stops_the_run_and_the_same_command_resumes_it(deployment, expected_weights, title):
    with mount_small_disk(deployment.directory / title) as fill_disk:
        adapt_process = deployment.start_run(f"{title}/run")
        deployment.wait_for_progress(title)
        padding_file = fill_disk()
        assert adapt_process.wait(60) == 1
        assert "No space left on device. Free some disk space" in deployment.read_log("adapt")
        assert "Traceback" not in deployment.read_log("adapt")
        padding_file.unlink()
        deployment.start_adapt_command()
        assert deployment.wait_for_student_weights() == expected_weights


def test_full_owner_disk_pauses_the_run_until_space_is_freed(deployment, expected_weights):
    with mount_small_disk(deployment.get_node("smp").state_directory) as fill_disk:
        deployment.start_run("owner")
        deployment.wait_for_progress("Refining")
        padding_file = fill_disk()
        wait_until(lambda: "Waiting for smp: it could not write to its disk" in deployment.read_log("adapt"))
        assert "No space left on device" in deployment.read_log("smp")
        padding_file.unlink()
        assert deployment.wait_for_student_weights() == expected_weights


def test_full_federation_disk_does_not_affect_the_run(tmp_path, sources, frames, expected_weights):
    with (
        mount_small_disk(tmp_path / "fed") as fill_disk,
        FaultDeployment(tmp_path, sources, frames) as deployment,
    ):
        deployment.start_run("run")
        deployment.wait_for_progress("Predicting")
        fill_disk()  # the SuperLink keeps its messages in memory
        assert deployment.wait_for_student_weights() == expected_weights
