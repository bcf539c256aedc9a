"""Runs the model on batches of queued images, in a single worker thread."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from PIL import Image
from torch import Tensor

_MAX_BATCH_PIXELS = 2**21

Segment = Callable[[Sequence[Image.Image]], Tensor]
"""A function that maps images of one size to class ids (B, H, W)."""


@dataclass(frozen=True)
class _Job:
    image: Image.Image
    result: Future[Tensor] = field(default_factory=Future)


class Batcher:
    """Batches the images that were queued during the previous batch. It never waits for a batch to fill."""

    def __init__(self, segment: Segment, max_batch_size: int) -> None:
        self._segment = segment
        self._max_batch_size = max_batch_size
        self._pending_jobs: deque[_Job] = deque()
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(1)

    def submit(self, image: Image.Image) -> Future[Tensor]:
        """Queue `image`, and return a future for its class ids (H, W)."""
        job = _Job(image)
        with self._lock:
            self._pending_jobs.append(job)
        self._executor.submit(self._process_batch)
        return job.result

    def _process_batch(self) -> None:
        """Segment the oldest queued image together with other queued images of the same size."""
        with self._lock:
            if not self._pending_jobs:
                return
            image_size = self._pending_jobs[0].image.size
            width, height = image_size
            batch_size = max(1, min(self._max_batch_size, _MAX_BATCH_PIXELS // (width * height)))
            jobs = [job for job in self._pending_jobs if job.image.size == image_size][:batch_size]
            self._pending_jobs = deque(
                job for job in self._pending_jobs if all(job is not batched_job for batched_job in jobs)
            )
        jobs = [job for job in jobs if job.result.set_running_or_notify_cancel()]
        if jobs:
            try:
                masks = self._segment([job.image for job in jobs])
            except Exception as error:  # such as GPU out-of-memory: the next batch may still fit
                for job in jobs:
                    job.result.set_exception(error)
                return
            for job, mask in zip(jobs, masks, strict=True):
                job.result.set_result(mask)

    def close(self, timeout: float) -> bool:
        """Shut down the worker. Return False if a batch is still running after `timeout` seconds."""
        shutdown_thread = threading.Thread(
            target=partial(self._executor.shutdown, cancel_futures=True), daemon=True
        )
        shutdown_thread.start()
        shutdown_thread.join(timeout)
        return not shutdown_thread.is_alive()
