"""The lock that serialises the CPU work of nodes on one machine, with its real 3 s staleness timeout."""

import os
import tempfile
import threading

import pytest
from filelock import FileLock

from ucda.clients.node.cpu_lock import acquire_cpu_lock


@pytest.fixture(autouse=True)
def lock_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"ucda-cpu-{os.getuid()}.lock"


def start_waiting_thread():
    """Return an event that is set once another thread has entered `acquire_cpu_lock`."""
    entered_event = threading.Event()

    def enter_lock():
        with acquire_cpu_lock():
            entered_event.set()

    threading.Thread(target=enter_lock, daemon=True).start()
    return entered_event


def test_lock_blocks_while_its_holder_sends_heartbeats():
    with acquire_cpu_lock():
        entered_event = start_waiting_thread()
        assert not entered_event.wait(4.5)
    assert entered_event.wait(30)


def test_lock_is_skipped_when_its_holder_sends_no_heartbeats(lock_file):
    with FileLock(lock_file):
        assert start_waiting_thread().wait(30)
