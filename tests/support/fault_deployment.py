"""The deployment, settings and small filesystem that the tests in tests/e2e/faults inject faults into."""

import json
import os
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.constants import QUICK_SETTINGS, STUDENT_WEIGHTS
from tests.support.deployment import Deployment
from tests.support.files import write_edited_source
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until
from ucda.common.config import merge_tables
from ucda.server.run.directory import RunDirectory
from ucda.server.run.state import RunState

FRAME_COUNT = 70
"""Enough frames for three requests of each type."""
FAULT_SETTINGS = merge_tables(
    QUICK_SETTINGS, {"rounds": 1, "checkpoint_steps": 10, "refine": {"steps": 40}, "distil": {"steps": 100}}
)


class FaultDeployment(Deployment):
    """Has the owners `smp`, which connects through `proxy`, and `ucda`. It tracks one run at a time."""

    def __init__(self, directory, sources, frames):
        super().__init__(directory)
        self.frames = frames
        ca_file = self.federation.certificates.authority_certificate_file
        self.proxy = Proxy(directory / "proxy", self.port, ca_file)
        source_file = write_edited_source(sources["smp"], directory / "smp.toml", {})
        self.add_owner("smp", source_file, "--proxy", self.proxy.url, "--extra-ca", self.proxy.ca_file)
        self.add_owner("ucda", sources["ucda"])

    def start_run(self, run_name, **owner_settings):
        """Start the federation and nodes if necessary, then start `ucda adapt` and return its process."""
        if "up" not in self.processes:
            self.start_federation()
        for name in {"smp", "ucda"} - self.processes.keys():
            self.start_node(name)
        self.wait_until_healthy("smp", "ucda")
        self.run_name = run_name
        self.set_owner_settings(**owner_settings)
        (self.directory / "adapt.log").unlink(missing_ok=True)
        return self.start_adapt_command()

    def set_owner_settings(self, **owner_settings):
        """Set the `[owners]` table for the next `start_adapt_command`."""
        settings = FAULT_SETTINGS | {"owners": owner_settings}
        self._adapt_arguments = self.build_adapt_arguments(self.run_name, self.frames, settings)

    def start_adapt_command(self):
        """Start `ucda adapt` as `processes["adapt"]`. A repeated call rejoins or resumes the run."""
        return self.start_ucda("adapt", *self._adapt_arguments)

    @property
    def run_directory(self):
        return self.directory / self.run_name

    @property
    def run_id(self):
        return json.loads((self.run_directory / "run.json").read_text())["id"]

    def read_progress_events(self):
        try:
            lines = self.federation.get_queued_run(self.run_id).progress_file.read_text().split("\n")[:-1]
        except FileNotFoundError:
            return []
        return [json.loads(line) for line in lines if line.endswith("]")]

    def read_finished_stages(self):
        return RunState.load(RunDirectory(self.run_directory)).stages

    def wait_for_progress(self, title, after_stage=None, require_advance=True):
        """Wait until the latest progress bar's title starts with `title`, and `after_stage` has finished.

        With `require_advance`, that bar must also have advanced for `smp` or for the coordinator.
        """

        def has_progressed():
            assert self.processes["adapt"].poll() is None, self.read_log("adapt")
            events = self.read_progress_events()
            open_indices = [index for index, event in enumerate(events) if event[0] == "open"]
            if not open_indices or not events[open_indices[-1]][1].startswith(title):
                return False
            if after_stage and after_stage not in self.read_finished_stages():
                return False
            advance_events = [event for event in events[open_indices[-1] :] if event[0] == "advance"]
            return not require_advance or any(amount for _, name, amount in advance_events if name != "ucda")

        wait_until(has_progressed, 180, poll_interval=0.005)

    def wait_for_student_weights(self):
        """Wait for `ucda adapt` to succeed, and return the bytes of the student's weights file."""
        assert self.processes["adapt"].wait(300) == 0, self.read_log("adapt")
        return (self.run_directory / STUDENT_WEIGHTS).read_bytes()


@contextmanager
def mount_small_disk(directory):
    """Mount a 150 MB tmpfs. Yield a function that fills it and returns the file that takes the space."""
    if os.geteuid():
        pytest.skip("mounting a tmpfs requires root")
    directory.mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=150m", "tmpfs", directory], check=True)

    def fill_disk():
        padding_file = directory / "padding"
        with padding_file.open("wb", buffering=0) as file, pytest.raises(OSError, match="No space"):
            while True:
                file.write(bytes(2**20))
        return padding_file

    try:
        yield fill_disk
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)
