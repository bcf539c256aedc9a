"""Messages and progress, as records of the `ucda` logger. Only a process's entry point adds handlers."""

import json
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from ucda.common.terminal import escape_name

logger = logging.getLogger("ucda")
progress_logger = logger.getChild("progress")
"""Logs a line of counts at INFO, and at DEBUG each event that a progress bar needs."""

_LOG_INTERVAL_SECONDS = 30


def get_progress_event(record: logging.LogRecord) -> tuple[Any, ...] | None:
    """Return ("open", title, totals), ("advance", name, amount) or ("close",); None for a message."""
    return getattr(record, "progress_event", None)


def _log_event(*event: object) -> None:
    progress_logger.debug("%s", event, extra={"progress_event": event})


@contextmanager
def track_named_progress(title: str, totals: Mapping[str, int]) -> Iterator[Callable[..., None]]:
    """Track one counter for each name in `totals`. Yields `advance(name, amount=1)`."""
    counts = dict.fromkeys(totals, 0)
    start_time = time.monotonic()
    last_log_time = start_time

    def log_counts() -> None:
        nonlocal last_log_time
        last_log_time = time.monotonic()
        text = ", ".join(f"{name} {count}/{totals[name]}".strip() for name, count in counts.items())
        progress_logger.info(escape_name(f"{title}: {text} ({last_log_time - start_time:.0f} s)"))

    def advance(name: str, amount: int = 1) -> None:
        counts[name] += amount
        _log_event("advance", name, amount)
        if time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS and counts != totals:
            log_counts()

    _log_event("open", title, totals)
    try:
        yield advance
    finally:
        _log_event("close")
    log_counts()


@contextmanager
def track_progress(title: str, total: int) -> Iterator[Callable[..., None]]:
    """Track a single counter. Yields `advance(amount=1)`."""
    with track_named_progress(title, {"": total}) as advance:
        yield partial(advance, "")


@contextmanager
def attach_handler(handler: logging.Handler) -> Iterator[None]:
    """Send every record of the `ucda` logger to `handler`, and none to the root logger."""
    original_level = logger.level
    original_propagate = logger.propagate
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(original_level)
        logger.propagate = original_propagate


class _ProgressFileHandler(logging.Handler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__()
        self._file = file

    def emit(self, record: logging.LogRecord) -> None:
        event = get_progress_event(record)
        if record.name != progress_logger.name:
            event = ("say", record.getMessage(), record.levelno)
        if event:
            with suppress(OSError):  # a full disk is reported by the stage that it stops
                self._file.write(f"{json.dumps(event)}\n".encode())


@contextmanager
def write_progress_to(path: Path) -> Iterator[None]:
    """Append all messages and progress events to `path` as JSON lines, for another process to display."""
    with path.open("ab", buffering=0) as file:
        file.write(b"\n")  # the previous writer may have crashed in the middle of a line
        with attach_handler(_ProgressFileHandler(file)):
            yield
