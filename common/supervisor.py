"""Child processes that are restarted when they exit, and never outlive this process."""

import os
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

_STOP_TIMEOUT_SECONDS = 5
_STABLE_UPTIME_SECONDS = 15
"""Each exit before this uptime increases the restart delay, up to this same value."""


@dataclass
class Service:
    """A supervised child process, in its own process group."""

    command: Sequence[object]
    environment: Mapping[str, str]
    _process: subprocess.Popen[bytes] | None = field(default=None, init=False)
    _start_time: float = field(default=0.0, init=False)
    _restart_delay: float = field(default=0.0, init=False)

    def poll_process(self) -> bool:
        """Start the process if its restart delay has elapsed. Return True if this call detects its exit."""
        elapsed_seconds = time.monotonic() - self._start_time
        if self._process is None and elapsed_seconds >= self._restart_delay:
            self._start_process()
        elif self._process and self._process.poll() is not None:
            if elapsed_seconds < _STABLE_UPTIME_SECONDS:
                self._restart_delay = min(_STABLE_UPTIME_SECONDS, 1 + 1.5 * self._restart_delay)
            else:
                self._restart_delay = 0
            self.stop()
            return True
        return False

    def _start_process(self) -> None:
        command = [str(argument) for argument in self.command]
        self._process = subprocess.Popen(
            command, env=self.environment, stdin=subprocess.DEVNULL, start_new_session=True
        )
        self._start_time = time.monotonic()
        # The watchdog kills the child's process group when the pipe closes, which it does even on SIGKILL.
        watchdog_command = ["/bin/sh", "-c", f"read _; kill -KILL -{self._process.pid} 2>/dev/null"]
        self._watchdog = subprocess.Popen(watchdog_command, stdin=subprocess.PIPE, start_new_session=True)

    def send_signal(self, signal_number: int) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal_number)

    def stop(self) -> None:
        """Terminate the process group. A later `poll_process` restarts the process."""
        if self._process:
            self.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_TIMEOUT_SECONDS)
            self._watchdog.communicate()
            self._process.wait()
            self._process = None


@contextmanager
def supervise_services(*services: Service, interval_seconds: float) -> Iterator[Iterator[None]]:
    """Yield an iterator that ticks every `interval_seconds` until SIGTERM, SIGINT or SIGHUP arrives.

    When the block exits, the services are stopped in the order given.
    """
    received_signals: list[int] = []
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # nohup sets SIGHUP to SIG_IGN
            signal.signal(signal_number, lambda signal_number, _: received_signals.append(signal_number))

    def generate_ticks() -> Iterator[None]:
        while not received_signals:
            yield
            time.sleep(interval_seconds)

    try:
        yield generate_ticks()
    finally:
        for service in services:
            service.stop()


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def build_python_command(module_name: str, *arguments: object) -> list[object]:
    """Return the command that runs a module with the current interpreter."""
    # -P keeps the working directory off sys.path, where a `ucda` directory would shadow the package.
    return [sys.executable, "-P", "-m", module_name, *arguments]


def build_relay_environment(flower_home: Path) -> dict[str, str]:
    """Return the environment for a process that relays messages."""
    # With this threshold, glibc returns the memory of freed messages to the operating system.
    return {"MALLOC_MMAP_THRESHOLD_": "1048576"} | _build_base_environment(flower_home)


def build_model_environment(flower_home: Path) -> dict[str, str]:
    """Return the environment for a process that trains a model."""
    return _build_base_environment(flower_home) | _build_no_proxy_environment()


def _build_base_environment(flower_home: Path) -> dict[str, str]:
    path = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ.get('PATH', '')}"
    return {
        "FLWR_LOG_LEVEL": "ERROR",
        **os.environ,
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "FLWR_HOME": str(flower_home.resolve()),
        "PATH": path,
    }


def _build_no_proxy_environment() -> dict[str, str]:
    """Return a `no_proxy` variable that adds 127.0.0.1 to the hosts that bypass the proxy."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    return {"no_proxy": hosts if hosts == "*" else ",".join(filter(None, [hosts, "127.0.0.1"]))}
