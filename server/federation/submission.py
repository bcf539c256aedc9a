"""`ucda adapt --federation`: submits a run to `federation up`, and displays its progress."""

import json
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

from ucda.common.errors import UserError
from ucda.common.progress import logger, track_named_progress
from ucda.server.federation.cancellation import CANCELLED_MARKER
from ucda.server.federation.directory import Federation
from ucda.server.federation.run_queue import QueuedRun
from ucda.server.run.directory import RunDirectory
from ucda.server.run.state import RunState
from ucda.server.run.stored_run import StoredRun

_STARTUP_TIMEOUT_SECONDS = 60


def submit_run(run: StoredRun, federation: Federation, device_name: str) -> QueuedRun:
    """Wait until the federation is running, then queue `run` and return its queue entry."""
    if (run.directory.path / CANCELLED_MARKER).exists() and "close" not in run.state.stages:
        raise UserError(
            f"{run.directory.path}: was cancelled, and its owners delete their frames. "
            "Use a new output directory (--out)."
        )
    new_owners = sorted(federation.owner_registry.read_fingerprints().items() - run.manifest.owners.items())
    if new_owners:
        names = ", ".join(name for name, _ in new_owners)
        logger.info(f"On the roster, but not part of this run: {names}.")
    _wait_until_running(federation, "Nothing was sent.")
    queued_run = federation.get_queued_run(run.manifest.id)
    queued_run.submit(run.directory.path, device_name)
    return queued_run


def follow_run(queued_run: QueuedRun, federation: Federation) -> None:
    """Display the run's progress until it ends. Raise UserError with its outcome unless it finished."""
    try:
        earlier_run_directories = [
            open_run.run_directory
            for open_run in federation.list_open_runs()
            if open_run.submit_time < queued_run.submit_time
        ]
        if earlier_run_directories:
            logger.info(f"Waiting for the run in {earlier_run_directories[0]} to end.")
        _display_events(_read_events(queued_run, federation))
    except KeyboardInterrupt:
        _detach_from_run(queued_run, federation)
        raise
    if not queued_run.is_finished:
        raise UserError(queued_run.outcome)


def _detach_from_run(queued_run: QueuedRun, federation: Federation) -> None:
    """Handle Ctrl-C: leave the run running, or withdraw it if it is queued or still waits for its owners.

    Such a run must not start to send frames unattended.
    """
    if queued_run.has_started and "meet" in RunState.load(RunDirectory(queued_run.run_directory)).stages:
        command = f"ucda federation cancel {federation.directory} {queued_run.run_directory}"
        logger.info(f"Detached. The run continues, and the same command rejoins it. `{command}` stops it.")
    else:
        queued_run.record_outcome(
            f"{queued_run.run_directory}: withdrawn with Ctrl-C. The same command submits it again."
        )
        logger.info(queued_run.outcome)


def _wait_until_running(federation: Federation, timeout_hint: str) -> None:
    """Wait for `ucda federation up`. On timeout, raise a UserError that ends with `timeout_hint`."""
    if federation.is_running:
        return
    command = f"`ucda federation up {federation.directory}`"
    logger.info(f"Waiting for {command}.")
    deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    while not federation.is_running:
        if time.monotonic() > deadline:
            raise UserError(
                f"{federation.directory}: is not running after {_STARTUP_TIMEOUT_SECONDS} s. "
                f"Start {command}. {timeout_hint}"
            )
        time.sleep(0.5)


def _read_events(queued_run: QueuedRun, federation: Federation) -> Iterator[list[Any]]:
    """Yield the progress events from the current stage until the run ends, and all earlier messages."""
    with queued_run.progress_file.open("rb") as file:
        *backlog, partial_line = file.read().split(b"\n")
        stage_start_index = max(
            (index for index, line in enumerate(backlog) if line.startswith(b'["open"')), default=0
        )
        lines = [
            line
            for index, line in enumerate(backlog)
            if index >= stage_start_index or line.startswith(b'["say"')
        ]
        has_ended = False
        while lines or not has_ended:
            for line in lines:
                with suppress(ValueError):  # a line truncated by a crash or a full disk
                    yield json.loads(line)
            has_ended = not queued_run.is_open
            if not has_ended:
                _wait_until_running(federation, "The run then continues, and the same command rejoins it.")
                time.sleep(0.2)
            *lines, partial_line = (partial_line + file.read()).split(b"\n")


def _display_events(events: Iterator[list[Any]]) -> None:
    """Replay `events` as this process's progress bars and log messages."""
    advance: Callable[..., None] = lambda *_: None  # noqa: E731
    with ExitStack() as progress_stack:
        for event_type, *arguments in events:
            if event_type in ("open", "close"):
                progress_stack.close()
            if event_type == "open":
                advance = progress_stack.enter_context(track_named_progress(*arguments))
            elif event_type == "advance":
                advance(*arguments)
            elif event_type == "say":
                message, *levels = arguments  # ucda 0.1.0 wrote no level
                logger.log(levels[0] if levels else logging.INFO, message)
