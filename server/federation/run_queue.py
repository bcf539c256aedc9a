"""The on-disk queue entry of a submitted run, shared by `ucda adapt`, `federation up` and the ServerApp."""

import json
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ucda.common.atomic_io import write_bytes, write_json
from ucda.common.errors import UserError, format_error
from ucda.common.locks import is_locked
from ucda.common.progress import write_progress_to

FINISHED = "finished"
_OUTCOME_BYTES = 4096


class QueuedRun:
    """A directory with a symlink to the run directory, and its device, outcome, progress and lock files."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.progress_file = directory / "progress.jsonl"
        self._run_symlink = directory / "run"
        self._outcome_file = directory / "outcome"
        self._device_file = directory / "device"
        self._waiting_file = directory / "waiting.json"
        self._lock_file = directory / "lock"

    @property
    def run_directory(self) -> Path:
        return self._run_symlink.readlink()

    @property
    def device_name(self) -> str:
        """The device that the ServerApp runs models on."""
        return self._device_file.read_text() if self._device_file.exists() else "auto"

    @property
    def outcome(self) -> str:
        """An empty string while the run is open; afterwards FINISHED, or the reason that it stopped."""
        try:
            return self._outcome_file.read_bytes().decode(errors="ignore").strip()
        except FileNotFoundError:
            return f"{self.directory}: was deleted, which removed its run from the queue."

    @property
    def is_open(self) -> bool:
        """Whether the run is queued or running, so that it has no outcome yet."""
        return not self.outcome

    @property
    def is_finished(self) -> bool:
        return self.outcome == FINISHED

    @property
    def has_started(self) -> bool:
        """Whether a ServerApp has appended to the progress file, as it does once it holds the lock."""
        return self.progress_file.exists() and self.progress_file.stat().st_size > 0

    @property
    def is_busy(self) -> bool:
        """Whether a ServerApp holds the lock."""
        return is_locked(self._lock_file)

    @property
    def waiting_causes(self) -> dict[str, str]:
        """Maps each owner that holds the run up to the cause."""
        with suppress(FileNotFoundError, ValueError):
            return dict(json.loads(self._waiting_file.read_bytes()))
        return {}

    def record_waiting_causes(self, causes: Mapping[str, str]) -> None:
        if causes != self.waiting_causes:
            with suppress(OSError):  # a full disk is reported by the stage that it stops
                write_json(self._waiting_file, causes)

    @property
    def submit_time(self) -> float:
        return self._run_symlink.lstat().st_mtime

    def submit(self, run_directory: Path, device_name: str = "auto") -> None:
        """Queue the run in `run_directory`. Do nothing if it is already queued or running."""
        if self.is_open and self.run_directory == run_directory.resolve():
            return
        if self.is_open and self.run_directory.exists():
            raise UserError(f"{run_directory}: a copy of this run is in progress, in {self.run_directory}.")
        while self.is_busy:  # a stopped ServerApp releases the lock after a short delay
            time.sleep(0.2)
        write_bytes(self.progress_file, b"")
        self._waiting_file.unlink(missing_ok=True)
        write_bytes(self._device_file, device_name.encode())
        self._run_symlink.unlink(missing_ok=True)
        self._run_symlink.symlink_to(run_directory.resolve())
        write_bytes(self._outcome_file, b" " * _OUTCOME_BYTES)

    def record_outcome(self, outcome: str) -> None:
        """Store `outcome`, unless the run already has one.

        It overwrites the bytes that `submit` preallocated, so that a full disk can be reported.
        """
        if not self.is_open:
            return
        with self._outcome_file.open("r+b") as file:
            file.write(outcome.encode(errors="backslashreplace")[:_OUTCOME_BYTES].ljust(_OUTCOME_BYTES))

    def require_open(self) -> None:
        if outcome := self.outcome:
            raise UserError(outcome)

    def delete(self) -> None:
        self._outcome_file.unlink()  # first, so that a partly deleted entry is never listed
        shutil.rmtree(self.directory)

    @contextmanager
    def track_execution(self) -> Iterator[None]:
        """Hold the lock, write progress to the progress file, and record the outcome on exit.

        An exception other than UserError or OSError leaves the run open, so it is restarted.
        """
        with FileLock(self._lock_file):
            self.require_open()
            try:
                with write_progress_to(self.progress_file):
                    yield
            except (UserError, OSError) as error:
                self.record_outcome(format_error(error))
                raise
            self.record_outcome(FINISHED)
