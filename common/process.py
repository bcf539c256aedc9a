"""Process-wide configuration. Only a process's entry point may call this module."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from ucda.common.console import ConsoleHandler
from ucda.common.memory import tune_memory
from ucda.common.progress import attach_handler
from ucda.common.terminal import escape_log_records


@contextmanager
def configure_logging() -> Iterator[None]:
    """Print ucda's log to standard error, and escape control characters in every library's log."""
    escape_log_records()
    with attach_handler(ConsoleHandler()):
        yield


def configure_model_process() -> None:
    """Configure a process that runs models. Child processes inherit the OpenMP setting."""
    # At OpenMP's default, idle threads spin so long that two processes on shared cores are ten times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # Pillow's warning is redundant: MAX_PIXELS is lower than its limit, and has its own error message.
    warnings.filterwarnings("ignore", message=".*decompression bomb")
    tune_memory()
