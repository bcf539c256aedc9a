"""The device and precision that models run in. It is selected once, and passed to whatever needs it."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import groupby, islice
from math import prod
from typing import Literal

import torch
from torch import Tensor

from ucda.common.errors import UserError, get_first_line
from ucda.common.models.cpu_convolutions import FastCpuConvolutions
from ucda.common.parallel import prefetch_results

DeviceClass = Literal["cuda", "cpu-bfloat16", "cpu-float32"]

_BATCH_PIXELS = {"cpu": 2**20, "cuda": 2**22}


@dataclass(frozen=True)
class Device:
    torch_device: torch.device
    bfloat16: bool
    """Whether models run under bfloat16 autocast."""

    @property
    def is_cuda(self) -> bool:
        return self.torch_device.type == "cuda"

    @property
    def kind(self) -> DeviceClass:
        """The hardware class that default settings depend on."""
        if self.is_cuda:
            return "cuda"
        return "cpu-bfloat16" if self.bfloat16 else "cpu-float32"

    @property
    def name(self) -> str:
        """The argument for which `select_device` returns this device."""
        return str(self.torch_device) if self.is_cuda or self.bfloat16 else "cpu-float32"

    def list_replicas(self) -> list["Device"]:
        """Return every visible GPU for "cuda" without an index, and otherwise only this device."""
        if not self.is_cuda or self.torch_device.index is not None:
            return [self]
        gpu_indices = range(torch.cuda.device_count())
        return [replace(self, torch_device=torch.device("cuda", index)) for index in gpu_indices]

    @contextmanager
    def select_kernels(self) -> Iterator[None]:
        """Run a network in this device's precision and, in float32 on a CPU, with faster convolutions."""
        with (
            torch.autocast(self.torch_device.type, torch.bfloat16, enabled=self.bfloat16),
            FastCpuConvolutions() if self.kind == "cpu-float32" else nullcontext(),
        ):
            yield

    def move_tensor(self, tensor: Tensor) -> Tensor:
        """Copy `tensor` here without waiting for the GPU's queue."""
        return tensor.to(self.torch_device, non_blocking=self.is_cuda)

    def count_free_gpu_bytes(self) -> int:
        if not self.is_cuda:
            return 0
        cached_bytes = torch.cuda.memory_reserved(self.torch_device) - torch.cuda.memory_allocated(
            self.torch_device
        )
        return torch.cuda.mem_get_info(self.torch_device)[0] + cached_bytes

    def describe_peak_memory(self) -> str:
        """Return a sentence about this process's peak memory on a GPU, or "" on the CPU."""
        if not self.is_cuda:
            return ""
        return f"Peak GPU memory: {torch.cuda.max_memory_allocated(self.torch_device) / 10**9:.1f} GB."

    def map_on_host[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Apply `function` in order: in threads beside a GPU, and not where they would slow the model."""
        return prefetch_results(function, items) if self.is_cuda else map(function, items)

    def make_current(self) -> AbstractContextManager[object]:
        """Return a context in which this GPU is the calling thread's current CUDA device."""
        return torch.cuda.device(self.torch_device) if self.is_cuda else nullcontext()

    def fork_rng(self) -> AbstractContextManager[None]:
        """Return a context that restores the generators which `seed_rng` changes."""
        return torch.random.fork_rng(devices=[self.torch_device] if self.is_cuda else [])

    def seed_rng(self, seed: int) -> None:
        """Seed the CPU's generator and this GPU's. Another GPU may be training another model."""
        torch.default_generator.manual_seed(seed)
        if self.is_cuda:
            with self.make_current():
                torch.cuda.manual_seed(seed)

    def batch_by_size[Item](
        self, items: Iterable[Item], get_size: Callable[[Item], Sequence[int]]
    ) -> Iterator[list[Item]]:
        """Group consecutive images of equal size into batches that are large enough for this device."""
        for size, equal_items in groupby(items, get_size):
            batch_size = max(1, _BATCH_PIXELS[self.torch_device.type] // prod(size))
            while batch := list(islice(equal_items, batch_size)):
                yield batch


CPU_FLOAT32 = Device(torch.device("cpu"), bfloat16=False)


def run_in_fitting_batches[Item, Result](
    process_batch: Callable[[Sequence[Item]], Iterable[Result]], batch: Sequence[Item]
) -> list[Result]:
    """Return one result for each item, and halve `batch` for as long as the GPU runs out of memory."""
    try:
        return list(process_batch(batch))
    except torch.OutOfMemoryError:
        if len(batch) == 1:
            raise
    # Outside the handler, because the traceback holds the failed batch's tensors.
    halves = (batch[: len(batch) // 2], batch[len(batch) // 2 :])
    return [result for half in halves for result in run_in_fitting_batches(process_batch, half)]


@contextmanager
def explain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The GPU has too little free memory for one frame. Stop the other programs that use it. "
            "Otherwise lower --size or guide.longest_side for a run, with a new --out, "
            "or --window for a prediction."
        ) from error


@contextmanager
def seed_cpu_rng(seed: int) -> Iterator[None]:
    """Seed the CPU's generator, which initialises weights, and restore its state afterwards."""
    with CPU_FLOAT32.fork_rng():
        CPU_FLOAT32.seed_rng(seed)
        yield


def select_device(name: str | torch.device = "auto") -> Device:
    """Resolve "auto", "cpu", "cpu-float32", "cuda" or "cuda:N". "auto" is CUDA if there is a GPU.

    bfloat16 is used only where the hardware supports it, because emulation is slower than float32.
    """
    name = str(name).strip().lower()
    if name == "auto":
        name = "cuda" if _is_cuda_usable() else "cpu"
    if name == "cpu-float32":
        return CPU_FLOAT32
    if name == "cpu":
        return Device(torch.device("cpu"), torch.cpu._is_avx512_bf16_supported())
    if not (match := re.fullmatch(r"cuda(?::(0|[1-9][0-9]*))?", name)):
        raise UserError(f"The device is '{name}', expected auto, cpu, cpu-float32, cuda or cuda:N.")
    gpu_count = torch.cuda.device_count() if _is_cuda_usable() else 0
    if int(match[1] or 0) >= gpu_count:
        choices = f"cuda:0 to cuda:{gpu_count - 1}, or cpu" if gpu_count else "cpu"
        raise UserError(f"The device is '{name}', but PyTorch sees {gpu_count} CUDA GPUs. Use {choices}.")
    with torch.cuda.device(name):
        return Device(torch.device(name), torch.cuda.is_bf16_supported(including_emulation=False))


def _is_cuda_usable() -> bool:
    """Raises UserError for a GPU that PyTorch cannot initialise, since a CPU run has other defaults."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    with warnings.catch_warnings(record=True, action="always") as caught:
        if torch.cuda.is_available():
            return True
    causes = [str(warning.message) for warning in caught if "CUDA initialization" in str(warning.message)]
    # PyTorch warns only on the first call in a process. NVML counts the GPUs under any driver version.
    if not causes and torch.cuda.device_count():
        try:
            torch.cuda.init()
        except RuntimeError as error:
            causes.append(get_first_line(error))
    if causes:
        raise UserError(
            f"PyTorch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot use the GPU: "
            f"{causes[0]}\nUpdate the NVIDIA driver, or install a PyTorch build for it. "
            'To run on the CPU, use --device cpu or set CUDA_VISIBLE_DEVICES="".'
        )
    return False
