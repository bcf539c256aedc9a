"""The time and the peak memory of a command, and of the deployment's processes beside it."""

import sys
import time
from collections import Counter
from contextlib import suppress

import psutil

_COMMAND_SUBSTRINGS_BY_ROLE = {
    "ServerApp": "serverapp",
    "owner": "clients.node.executor",
    "Flower's SuperLink": "superlink",
    "Flower's SuperNode": "supernode",
}
_POLL_INTERVAL_SECONDS = 0.2


def _find_process_role(process: psutil.Process) -> str | None:
    # Only the program or module counts: later options also contain these substrings.
    command_prefix = " ".join(process.cmdline()[:4])
    for role, substring in _COMMAND_SUBSTRINGS_BY_ROLE.items():
        if substring in command_prefix:
            return role
    return None


def monitor_command(command: psutil.Popen) -> tuple[float, Counter[str]]:
    """Wait for `command`. Return its seconds, and role → peak RSS in MiB for this process's descendants."""
    start_time = time.monotonic()
    peak_mib = Counter[str]()
    while command.poll() is None:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if role := "command" if process == command else _find_process_role(process):
                    peak_mib[role] = max(peak_mib[role], process.memory_info().rss // 2**20)
        time.sleep(_POLL_INTERVAL_SECONDS)
    if command.returncode:
        sys.exit(f"`{' '.join(command.args)}` exited with code {command.returncode}.")
    return time.monotonic() - start_time, peak_mib
