"""Loading each step's batch, in worker processes when the model trains on a GPU."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ucda.common.data.nested_tensors import map_tensors
from ucda.common.models.device import Device

_MAX_WORKERS = 8
_MIN_STEPS_PER_WORKER = 8
_MAIN_MODULE_LOCK = threading.Lock()


class StepDataset[Item](Protocol):
    """Maps a training step to its batch. The batch depends only on `seed` and the step."""

    @property
    def seed(self) -> int: ...

    def __getitem__(self, step: int) -> Item: ...

    def move_batch(self, batch: Item, device: Device) -> Item:
        """Complete `batch` on `device`. Unlike `__getitem__`, this runs in the process that trains."""

    def select_shard(self, rank: int, world_size: int) -> "StepDataset[Item]":
        """Return the dataset of one rank's part of each batch."""


@dataclass(frozen=True)
class _PinnableBatch:
    """DataLoader pins a custom type only through this method."""

    batch: Any

    def pin_memory(self) -> "_PinnableBatch":
        return _PinnableBatch(map_tensors(self.batch, Tensor.pin_memory))


def count_loader_workers(device: Device, step_count: int) -> int:
    if not device.is_cuda:  # workers would only take cores from the model
        return 0
    spare_cores_per_gpu = (os.cpu_count() or 1) // torch.cuda.device_count() - 1
    return max(0, min(_MAX_WORKERS, spare_cores_per_gpu, step_count // _MIN_STEPS_PER_WORKER))


def load_batches[Item](dataset: StepDataset[Item], steps: range, device: Device) -> Iterator[Item]:
    worker_count = count_loader_workers(device, len(steps))
    if not worker_count:
        return (dataset.move_batch(dataset[step], device) for step in steps)
    # Forking a process with threads is unsafe. Preloading saves each worker the import of torch and timm.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "ucda.common.models.serialisation"])
    loader = DataLoader(
        cast(Any, dataset),
        batch_size=None,
        sampler=steps,
        num_workers=worker_count,
        multiprocessing_context=context,
        collate_fn=cast(Any, _PinnableBatch),
        pin_memory=device.is_cuda,
    )
    with _hide_main_module(), device.make_current():
        return (dataset.move_batch(item.batch, device) for item in iter(loader))


@contextmanager
def _hide_main_module() -> Iterator[None]:
    """A new worker imports `__main__`, which would run a user's script again if it has no main guard."""
    with _MAIN_MODULE_LOCK:
        main_module = sys.modules["__main__"]
        sys.modules["__main__"] = ModuleType("__main__")
        try:
            yield
        finally:
            sys.modules["__main__"] = main_module
