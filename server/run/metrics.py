"""Writes a run's metrics as JSON lines, and as TensorBoard events if TensorBoard is installed."""

import json
import time
from importlib.util import find_spec
from pathlib import Path


def append_metric(directory: Path, name: str, step: int, value: float) -> None:
    with (directory / "metrics.jsonl").open("a", encoding="utf-8") as file:
        record = {"name": name, "step": step, "value": value, "time": round(time.time(), 1)}
        print(json.dumps(record), file=file)
    if find_spec("tensorboard"):
        _append_tensorboard_event(directory / "tensorboard", name, step, value)


def _append_tensorboard_event(directory: Path, name: str, step: int, value: float) -> None:
    """Append one scalar event to the event file in `directory`."""
    # The standard writer's thread would hide a full disk, and it would start a new file at each resume.
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    event = Event(wall_time=time.time(), step=step, summary={"value": [{"tag": name, "simple_value": value}]})
    directory.mkdir(exist_ok=True)
    with (directory / "events.out.tfevents.ucda").open("ab") as file:
        RecordWriter(file).write(event.SerializeToString())
