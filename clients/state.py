"""An owner's persistent state: the files and the resource usage of each run."""

import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, Field, ValidationError

from ucda.clients.audit import append_entry
from ucda.clients.consent import RunConsent, list_proposed_runs
from ucda.common.atomic_io import read_versioned_json, write_bytes
from ucda.common.errors import MalformedError, UserError
from ucda.common.protocol.generated import federation_pb2 as pb
from ucda.common.store import Store

FORMAT_VERSION = 1
SECONDS_PER_DAY = 86_400
_USAGE_FILE = "usage.json"
_WORK_DIRECTORY = "work"
_RUN_ID_PATTERN = re.compile("[0-9a-f]{32}")


class Usage(BaseModel):
    """The resource usage of one run, as stored in usage.json."""

    started: float = Field(default_factory=time.time)
    closed: bool = False
    model_digest: str = ""
    images: dict[int, int] = Field(default_factory=dict)
    """Maps an image set to its image count."""
    steps: dict[int, int] = Field(default_factory=dict)
    """Maps a round to its training step count."""
    predictions: dict[str, set[tuple[int, int]]] = Field(default_factory=dict)
    """Maps a prediction variant to the (image set, image id) pairs that were requested with it."""

    @property
    def image_count(self) -> int:
        return sum(self.images.values())

    @property
    def step_count(self) -> int:
        return sum(self.steps.values())


class _UsageFile(BaseModel):
    format: int = FORMAT_VERSION
    runs: dict[str, Usage] = Field(default_factory=dict)


class OwnerState:
    """The state directory, which holds usage.json, the audit log and one subdirectory per run."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    @cached_property
    def usage(self) -> dict[str, Usage]:
        """The usage by run id. Raises UserError if usage.json is damaged, as the quotas are then unknown."""
        path = self.directory / _USAGE_FILE
        try:
            return _UsageFile(**read_versioned_json(path, FORMAT_VERSION)).runs if path.exists() else {}
        except ValidationError:
            raise UserError(f"{path}: damaged, or not written by ucda.") from None

    @classmethod
    @contextmanager
    def open_locked(cls, directory: Path, timeout: float = -1) -> Iterator["OwnerState"]:
        """Lock the state for modification. Changes to `usage` are lost unless `save_usage` is called."""
        with FileLock(directory / ".lock", timeout=timeout):
            yield cls(directory)

    def save_usage(self) -> None:
        write_bytes(self.directory / _USAGE_FILE, _UsageFile(runs=self.usage).model_dump_json().encode())

    def get_run(self, run_id: str) -> "OwnerRunState":
        return OwnerRunState(self, run_id)

    def list_run_ids(self) -> list[str]:
        """Return the runs that have used the node, and then those that are only proposed."""
        return list(dict.fromkeys([*self.usage, *list_proposed_runs(self.directory)]))

    def find_run(self, id_prefix: str) -> "OwnerRunState":
        """Return the only run whose id starts with `id_prefix`."""
        run_ids = [run_id for run_id in self.list_run_ids() if run_id.startswith(id_prefix.strip().lower())]
        if len(run_ids) != 1 or not id_prefix.strip():
            raise UserError(
                f"{len(run_ids)} runs have an id that starts with '{id_prefix}'. `ucda node status` "
                "lists them."
            )
        return self.get_run(run_ids[0])

    def delete_images(self, max_age_days: float, cause: str) -> list[str]:
        """Close the runs older than `max_age_days` and return their ids, even if usage.json is damaged."""
        start_times = {
            path.parent.name: _get_oldest_mtime(path)
            for path in self.directory.glob(f"*/{_WORK_DIRECTORY}")
            if _RUN_ID_PATTERN.fullmatch(path.parent.name)
        }
        with suppress(UserError):
            start_times |= {run_id: usage.started for run_id, usage in self.usage.items() if not usage.closed}
        cutoff_time = time.time() - max_age_days * SECONDS_PER_DAY
        expired_run_ids = [run_id for run_id, start_time in start_times.items() if start_time <= cutoff_time]
        for run_id in expired_run_ids:  # delete first, because a write would fail on a full disk
            self.get_run(run_id).delete_working_files()
        for run_id in expired_run_ids:
            self.get_run(run_id).close_run()
            append_entry(self.directory, {"run": run_id, "deleted": cause})
        return expired_run_ids


class OwnerRunState:
    """The files and the usage of one run."""

    def __init__(self, state: OwnerState, run_id: str) -> None:
        if not _RUN_ID_PATTERN.fullmatch(run_id):
            raise MalformedError(f"got run id {run_id[:40]!r}, expected 32 hexadecimal digits")
        self.state = state
        self.id = run_id
        self.directory = state.directory / run_id
        self.refined_directory = self.directory / "refined"
        self.consent = RunConsent(self.directory)
        self._work_directory = self.directory / _WORK_DIRECTORY

    def initialise_usage(self) -> None:
        """Create the run's usage record in memory, unless it exists."""
        self.state.usage.setdefault(self.id, Usage())

    @property
    def usage(self) -> Usage:
        usage = self.state.usage.get(self.id)
        if usage is None or usage.closed:
            raise FileNotFoundError(f"run {self.id} is unknown to this owner, or its images were deleted")
        return usage

    def get_image_store(self, image_set: int) -> Store:
        if image_set not in pb.ImageSet.values():
            raise MalformedError(f"got image set {image_set}, expected one of {pb.ImageSet.values()}")
        return Store(self._work_directory / pb.ImageSet.Name(image_set).lower())

    def get_supervision_store(self, round_number: int) -> Store:
        return Store(self._work_directory / f"supervision-{round_number}")

    def get_checkpoint_path(self, round_number: int) -> Path:
        return self._work_directory / f"checkpoint-{round_number}.pt"

    def get_revision_path(self, round_number: int) -> Path:
        """Return the path of the weights saved at the end of round `round_number`."""
        return self._work_directory / f"revision-{round_number}.safetensors"

    def get_original_classes_path(self, image_id: int) -> Path:
        """Return the path of the unrefined model's class ids for an image."""
        return self._work_directory / "original-classes" / str(image_id)

    def enter_round(self, round_number: int) -> None:
        """Delete the files that only earlier rounds need. Raise MalformedError for an earlier round."""
        current_round = max(self.usage.steps, default=1)
        if round_number < current_round:
            raise MalformedError(f"got round {round_number}, expected round {current_round} or later")
        shutil.rmtree(self.get_supervision_store(round_number - 1).directory, ignore_errors=True)
        self.get_checkpoint_path(round_number - 1).unlink(missing_ok=True)
        self.get_revision_path(round_number - 2).unlink(missing_ok=True)

    def count_disk_bytes(self) -> int:
        """Return the size of the working files and the refined model."""
        return _sum_file_sizes(self._work_directory, "*") + _sum_file_sizes(self.refined_directory, "*")

    def count_data_bytes(self) -> int:
        """Return the size in bytes of the stored images and supervision."""
        return _sum_file_sizes(self._work_directory, "*.bin")

    def delete_working_files(self) -> None:
        """Delete all of the run's files except the refined model."""
        if self._work_directory.exists():
            shutil.rmtree(self._work_directory)

    def close_run(self) -> None:
        """Delete the working files, and reject this run's later requests, such as one still in transit."""
        self.delete_working_files()
        with suppress(UserError):  # while usage.json is damaged, all other requests fail anyway
            usage = self.state.usage.setdefault(self.id, Usage())
            usage.closed = True
            usage.predictions = {}
            self.state.save_usage()


def _get_oldest_mtime(directory: Path) -> float:
    """Return the arrival time of the first image. Only image 0 is checked: listing the stores is slow."""
    return min(path.stat().st_mtime for path in (directory, *directory.glob("*/000000.bin")))


def _sum_file_sizes(directory: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in directory.rglob(pattern) if path.is_file())
