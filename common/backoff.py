"""The delay between polls."""

import time


class Backoff:
    """A delay that grows with the time since `reset`, so that idle polling leaves the CPU to the models."""

    def __init__(self, max_delay: float) -> None:
        self.max_delay = max_delay
        self.reset()

    def reset(self) -> None:
        self._reset_time = time.monotonic()

    def wait(self) -> None:
        idle_seconds = time.monotonic() - self._reset_time
        time.sleep(min(self.max_delay, max(0.02, idle_seconds / 10)))
