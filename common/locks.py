"""File locks, which the operating system releases even if the process crashes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ucda.common.errors import UserError


def is_locked(path: Path) -> bool:
    try:
        with FileLock(path, timeout=0):
            return False
    except Timeout:
        return True


@contextmanager
def acquire_exclusive_lock(path: Path, error_message: str) -> Iterator[None]:
    """Hold the lock during the block, or raise UserError(`error_message`) if it is already held."""
    try:
        lock = FileLock(path, timeout=0.5).acquire()  # `is_locked` holds the lock briefly
    except Timeout:
        raise UserError(error_message) from None
    with lock:
        yield
