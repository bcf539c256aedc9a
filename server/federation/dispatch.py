"""Starts queued runs as Flower runs one at a time, restarts those that crash, and delivers recalls."""

import time
from dataclasses import dataclass

from ucda.common.progress import logger
from ucda.server.federation.control import ADAPT_APP, RECALL_APP, ControlClient, build_bundle
from ucda.server.federation.run_queue import QueuedRun

_RECALL_RESTART_SECONDS = 5
_MAX_CRASH_COUNT = 5
_RESUME_HINT = "The same command resumes it."


@dataclass
class _Attempt:
    """One execution of a queued run as a Flower run."""

    queued_run: QueuedRun
    submit_time: float
    flower_run_id: int
    initial_progress_bytes: int
    """The progress file's size before the attempt. A ServerApp appends as soon as it locks the run."""


class Dispatcher:
    """Keeps the SuperLink's runs in step with the run queue and the pending recalls."""

    def __init__(self, control: ControlClient) -> None:
        self.control = control
        self.federation = control.federation
        self._attempt: _Attempt | None = None
        self._output_mtimes_at_crash: list[float] = []
        self._recall_run_id: int | None = None
        self._recall_start_time = -float("inf")

    def reset(self) -> None:
        """Discard the Flower run ids after a restart of the SuperLink, which loses its runs."""
        self._attempt = None
        self._recall_run_id = None

    def poll_runs(self) -> None:
        """Check the current run or start the next one, then deliver pending recalls."""
        if self._attempt and not self._attempt.queued_run.progress_file.exists():  # deleted manually
            self.control.stop_all_runs(self._recall_run_id)
            self._attempt = None
        elif self._attempt:
            self._poll_attempt(self._attempt)
        elif open_runs := self.federation.list_open_runs():
            self._start_attempt(open_runs[0])
        self._deliver_recalls()

    def _deliver_recalls(self) -> None:
        """Deliver recalls in a separate Flower run, so that they do not wait for an adaptation to end."""
        if self._recall_run_id and self.control.list_runs(self._recall_run_id)[0].status.status == "finished":
            self._recall_run_id = None
        if (
            not self._recall_run_id
            and time.monotonic() - self._recall_start_time > _RECALL_RESTART_SECONDS
            and self.federation.list_recalls()
            and self.federation.list_recalls(self.control.list_online_fingerprints())
        ):
            self._recall_run_id = self.control.start_run("", build_bundle(RECALL_APP))
            self._recall_start_time = time.monotonic()

    def _start_attempt(self, queued_run: QueuedRun) -> None:
        # Flower takes a minute to detect a crashed ServerApp.
        self.control.stop_all_runs(self._recall_run_id)
        if not queued_run.is_busy:
            initial_progress_bytes = queued_run.progress_file.stat().st_size
            flower_run_id = self.control.start_run(queued_run.directory.name, build_bundle(ADAPT_APP))
            self._attempt = _Attempt(
                queued_run, queued_run.submit_time, flower_run_id, initial_progress_bytes
            )
            logger.info(f"Started {queued_run.run_directory} as Flower run {flower_run_id}.")

    def _poll_attempt(self, attempt: _Attempt) -> None:
        """Clear `attempt` if its run has ended, been resubmitted or crashed."""
        queued_run = attempt.queued_run
        (flower_run,) = self.control.list_runs(attempt.flower_run_id)
        has_started = queued_run.progress_file.stat().st_size > attempt.initial_progress_bytes
        is_busy = queued_run.is_busy
        if not queued_run.is_open or queued_run.submit_time != attempt.submit_time:
            if is_busy or not has_started:
                self.control.stop_all_runs(self._recall_run_id)
            logger.info(f"{queued_run.run_directory}: {queued_run.outcome or 'resubmitted'}")
            self._output_mtimes_at_crash.clear()
            self.federation.delete_old_runs()
        elif flower_run.status.sub_status == "stopped":
            queued_run.record_outcome(f"{queued_run.run_directory}: stopped with `flwr stop`. {_RESUME_HINT}")
            return
        elif flower_run.status.status == "finished" or (has_started and not is_busy):
            self._record_crash(queued_run)
        else:
            return
        self._attempt = None

    def _record_crash(self, queued_run: QueuedRun) -> None:
        """Count a ServerApp crash, and end the run after `_MAX_CRASH_COUNT` crashes without progress.

        The count restarts whenever the run stores a new prediction, supervision or checkpoint.
        """
        output_paths = [*queued_run.run_directory.rglob("*.bin"), *queued_run.run_directory.glob("*.pt")]
        latest_mtime = max((path.stat().st_mtime for path in output_paths), default=0)
        self._output_mtimes_at_crash = [
            mtime for mtime in self._output_mtimes_at_crash if mtime == latest_mtime
        ] + [latest_mtime]
        logger.warning(f"The ServerApp of {queued_run.run_directory} exited before the run finished.")
        if len(self._output_mtimes_at_crash) >= _MAX_CRASH_COUNT:
            self._output_mtimes_at_crash.clear()
            queued_run.record_outcome(
                f"{queued_run.run_directory}: its ServerApp crashed {_MAX_CRASH_COUNT} times without "
                f"progress, possibly out of memory. `flwr log` shows its output. {_RESUME_HINT}"
            )
