"""Serialises the CPU work of nodes on one machine. Concurrently, each needs nearly twice the CPU time."""

import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_STALE_SECONDS = 3
_MAX_WAIT_SECONDS = 300


@contextmanager
def acquire_cpu_lock() -> Iterator[None]:
    """Hold the CPU lock. It is only an optimisation, so it is skipped on a stale holder, timeout or error."""
    lock_path = Path(tempfile.gettempdir(), f"ucda-cpu-{os.getuid()}.lock")
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    release_event = threading.Event()

    def send_heartbeats() -> None:
        """Update the lock file's mtime every second, so that waiting nodes do not treat it as stale."""
        with suppress(OSError):
            os.utime(lock_path)
            while not release_event.wait(1):
                os.utime(lock_path)

    with ExitStack() as exit_stack:
        with suppress(OSError):
            while time.monotonic() < deadline:
                try:
                    exit_stack.enter_context(FileLock(lock_path, timeout=1))
                except Timeout:
                    if time.time() - lock_path.stat().st_mtime < _STALE_SECONDS:
                        continue
                else:
                    exit_stack.callback(release_event.set)
                    threading.Thread(target=send_heartbeats, daemon=True).start()
                break
        yield
