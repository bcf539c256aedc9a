"""Data-parallel training under `torchrun`. Rank 0 runs the command, and broadcasts each training job."""

import gc
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, Protocol

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from ucda.common.errors import UserError
from ucda.common.models.device import Device

# Ranks above 0 block in a broadcast while rank 0 runs the non-training stages.
_PROCESS_GROUP_TIMEOUT = timedelta(days=30)
# False while rank 0 trains alone, as it does for a local owner's refinement.
_is_inside_ddp: ContextVar[bool] = ContextVar("is_inside_ddp", default=False)


class Job(Protocol):
    def run(self) -> None: ...


def get_world_size() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def get_rank_and_world_size() -> tuple[int, int]:
    """Return this process's rank and the world size inside `wrap_with_ddp`, and (0, 1) outside it."""
    return (distributed.get_rank(), get_world_size()) if _is_inside_ddp.get() else (0, 1)


def check_device(device: Device) -> None:
    """Raise UserError unless each of torchrun's processes on this machine can have its own `device`."""
    if get_world_size() == 1 or not device.is_cuda:
        return
    if device.torch_device.index is not None:
        raise UserError(f"Under torchrun each process has its own GPU. Use --device cuda, not {device.name}.")
    if (process_count := int(os.environ["LOCAL_WORLD_SIZE"])) > torch.cuda.device_count():
        raise UserError(
            f"torchrun started {process_count} processes for {torch.cuda.device_count()} GPUs. "
            "Use --nproc-per-node gpu."
        )


def run_distributed(command: Callable[[], object]) -> None:
    """Run `command` on rank 0, and its jobs on the other ranks. If it fails, torchrun ends those."""
    local_rank = int(os.environ["LOCAL_RANK"])
    has_cuda = torch.cuda.is_available()
    if has_cuda and local_rank < torch.cuda.device_count():
        torch.cuda.set_device(local_rank)
    distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if has_cuda else "gloo", timeout=_PROCESS_GROUP_TIMEOUT
    )
    if distributed.get_rank():
        while job := _receive_job(local_rank):
            job.run()
    else:
        try:
            command()
        except SystemExit as system_exit:
            if system_exit.code:
                raise
        broadcast_job(None)
    # A remaining reference to the process group would keep its threads alive until exit, where they abort.
    gc.collect()
    distributed.destroy_process_group()


def broadcast_job(job: Job | None) -> None:
    """Send a copy of `job`, with its models, to each rank above 0. None ends those ranks."""
    if get_world_size() > 1:
        buffer = io.BytesIO()
        torch.save(job, buffer)
        _broadcast_bytes(buffer.getvalue())


def _receive_job(local_rank: int) -> Job | None:
    buffer = io.BytesIO(_broadcast_bytes(b""))
    return torch.load(buffer, {"cuda:0": f"cuda:{local_rank}"}, weights_only=False)


def _broadcast_bytes(data: bytes) -> bytes:
    objects = [data]
    distributed.broadcast_object_list(objects, device=torch.device("cpu"))
    return objects[0]


class _LossModule(nn.Module):
    """DDP synchronises gradients only for a call of `forward`, so that has to include the objective."""

    def __init__(self, model: nn.Module, objective: Callable[[Any, Any], Tensor]) -> None:
        super().__init__()
        self.model = model
        self.objective = objective

    def forward(self, batch: object) -> Tensor:
        return self.objective(self.model, batch)


@contextmanager
def wrap_with_ddp(
    model: nn.Module, objective: Callable[[Any, Any], Tensor]
) -> Iterator[Callable[..., Tensor]]:
    """Yield an equivalent of `objective` whose gradients are averaged over all ranks."""
    if get_world_size() == 1:
        yield objective
        return
    ddp_module = DistributedDataParallel(_LossModule(model, objective), find_unused_parameters=True)
    token = _is_inside_ddp.set(True)
    try:
        yield lambda _model, batch: ddp_module(batch)
    finally:
        _is_inside_ddp.reset(token)


def average_over_ranks(value: Tensor) -> Tensor:
    """Return the mean of `value` over all ranks inside `wrap_with_ddp`, and `value` outside it."""
    if not _is_inside_ddp.get():
        return value
    total = value.clone()
    distributed.all_reduce(total)
    return total / get_world_size()


def compute_loss_denominator(cell_count: Tensor) -> Tensor:
    """Return the divisor of this rank's summed loss that makes DDP's average the whole batch's mean."""
    _, world_size = get_rank_and_world_size()
    return average_over_ranks(cell_count).clamp(min=1 / world_size)
