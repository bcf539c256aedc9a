"""Memory settings for a process that runs models."""

import atexit
import ctypes
import gc
import os
import platform
import sys

# Parameter numbers of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_MALLOC_THRESHOLD_BYTES = 2**30


def tune_memory() -> None:
    """Configure the garbage collector and the allocator for speed, process-wide."""
    # Importing PyTorch creates a million objects, which makes full collections slow.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    # glibc unmaps large freed arrays, and the page faults on reallocation cost more than most operations.
    if platform.libc_ver()[0] == "glibc":
        for parameter in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(parameter, _MALLOC_THRESHOLD_BYTES)


def skip_collection_at_exit() -> None:
    """Skip the garbage collection at interpreter exit, which takes one second.

    Call this first, so that its exit handler runs after every other one.
    """

    def freeze_objects() -> None:
        gc.freeze()
        # nanobind would report each uncollected type of Triton and ONNX as a leak, from C's own atexit.
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)

    atexit.register(freeze_objects)
