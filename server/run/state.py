"""ledger.json: the stages that a run has finished, and the state that they left."""

import time
from collections.abc import Callable

from pydantic import BaseModel, Field, PrivateAttr, ValidationError

from ucda.common.atomic_io import read_versioned_json, write_json
from ucda.common.data.class_map import Groups
from ucda.common.errors import UserError
from ucda.server.run import metrics
from ucda.server.run.directory import FORMAT, RunDirectory
from ucda.server.run.results import StageResult

MetricRecorder = Callable[[str, int, float], None]
"""Takes a metric's name, the step and the value."""


class OwnerRecord(BaseModel):
    groups: Groups = ()
    """The target classes behind each of the owner's logit channels."""
    frozen_at: int | None = None
    """The last round in which the owner refined. None while it still refines."""
    excluded: str | None = None
    """Why the owner was excluded, if it was."""
    closed: bool = False
    """Whether the owner has confirmed that it deleted the images."""
    scale: float = 1.0
    """The input scale that was selected for its model."""
    longest_side: int = 0
    """The longest image side that its policy allows."""
    licence: str | None = None

    def get_revision(self, round_index: int) -> int:
        """Return the revision of the owner's model after that round. A frozen teacher keeps its last one."""
        return round_index if self.frozen_at is None else min(round_index, self.frozen_at)


class Traffic(BaseModel):
    down: int = 0
    """Bytes to the owner."""
    up: int = 0
    """Bytes from the owner."""


class RunState(BaseModel):
    format: int = FORMAT
    seconds: float = 0
    """The working time, summed over resumes."""
    stages: dict[str, StageResult] = Field(default_factory=dict)
    """The finished stages, by name."""
    traffic: dict[str, dict[str, Traffic]] = Field(default_factory=dict)
    """Owner → request type → bytes."""
    owners: dict[str, OwnerRecord] = Field(default_factory=dict)
    sent: dict[str, int] = Field(default_factory=dict)
    """Transfer → the number of images that its owner has acknowledged."""
    metrics: dict[str, dict[int, float]] = Field(default_factory=dict)
    """Name → step → value."""

    _directory: RunDirectory = PrivateAttr()
    _last_save_time: float = PrivateAttr(default_factory=time.monotonic)

    @classmethod
    def load(cls, directory: RunDirectory) -> "RunState":
        """Read the stored state, or return an empty one for a run that has not started."""
        path = directory.state_file
        try:
            state = cls.model_validate(read_versioned_json(path, FORMAT)) if path.exists() else cls()
        except ValidationError:
            raise UserError(f"{path}: damaged, or not written by ucda.") from None
        state._directory = directory
        return state

    def start_timer(self, start_time: float) -> None:
        """Count the working time from `start_time`, a value of `time.monotonic`."""
        self._last_save_time = start_time

    def save(self) -> None:
        now = time.monotonic()
        self.seconds += now - self._last_save_time
        self._last_save_time = now
        write_json(self._directory.state_file, self.model_dump())

    def run_stage[**Parameters](
        self,
        name: str,
        stage: Callable[Parameters, StageResult | None],
        *arguments: Parameters.args,
        **options: Parameters.kwargs,
    ) -> None:
        """Call `stage` and store its result, unless `name` has finished. A stage must be idempotent."""
        if name in self.stages:
            return
        start_time = time.monotonic()
        result = stage(*arguments, **options) or StageResult()
        seconds = round(time.monotonic() - start_time, 1)
        self.stages[name] = StageResult(**result.model_dump(exclude_unset=True), seconds=seconds)
        self.record_metric(f"seconds/{name}", 0, seconds)
        self.save()

    def get_result[Result: StageResult](self, name: str, result_type: type[Result]) -> Result:
        """Return the result of the finished stage `name`."""
        return result_type.model_validate(self.stages[name].model_dump())

    def record_metric(self, name: str, step: int, value: float) -> None:
        """Record each step once, even if a resumed stage repeats it."""
        series = self.metrics.setdefault(name, {})
        if step not in series:
            series[step] = round(value, 5)
            metrics.append_metric(self._directory.path, name, step, series[step])

    def count_traffic(self, owner: str, request_type: str, bytes_down: int, bytes_up: int) -> None:
        traffic = self.traffic.setdefault(owner, {}).setdefault(request_type, Traffic())
        traffic.down += bytes_down
        traffic.up += bytes_up
        self.save()
