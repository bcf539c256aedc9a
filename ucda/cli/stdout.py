"""Keeping standard output for a command's own results."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

_STDOUT, _STDERR = 1, 2


@contextmanager
def divert_stdout() -> Iterator[None]:
    """Send to standard error whatever is printed inside: by Python, a C extension or a child process."""
    sys.stdout.flush()
    saved_descriptor = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved_descriptor, _STDOUT)
        os.close(saved_descriptor)
        # Exit handlers registered inside, and the flush of C's buffer, come after this one.
        atexit.register(_divert_until_exit)


def _divert_until_exit() -> None:
    sys.stdout.flush()
    os.dup2(_STDERR, _STDOUT)
