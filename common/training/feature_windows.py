"""Cutting the crops' windows from cached feature maps, on the device that trains."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ucda.common.data.grid import Size
from ucda.common.models.device import Device

_MAX_GPU_MEMORY_FRACTION = 0.3


class FeatureSource(Protocol):
    def compute_input_size(self, frame_size: Size, /) -> Size:
        """Return the size to which a frame is rescaled for the student."""

    def __getitem__(self, image_id: int, /) -> list[Tensor]:
        """Return the image's feature maps, each (h, w, channels)."""


class FeatureWindow(NamedTuple):
    image_id: int
    rows: slice
    columns: slice


class FeatureWindowReader:
    """A GPU keeps the maps that fit, because copying a batch's windows to it takes longer than the step."""

    def __init__(self, source: FeatureSource) -> None:
        self._source = source
        self._resident_levels: dict[int, list[Tensor]] = {}
        self._remaining_bytes: float | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader worker gets none of the GPU's tensors."""
        return type(self), (self._source,)

    def read_windows(self, windows: Sequence[FeatureWindow], device: Device) -> list[Tensor]:
        """Return each level's windows, (B, channels, rows, columns)."""
        crops = [
            [device.move_tensor(level[rows, columns]) for level in self._read_levels(image_id, device)]
            for image_id, rows, columns in windows
        ]
        return [torch.stack(level).permute(0, 3, 1, 2) for level in zip(*crops, strict=True)]

    def _read_levels(self, image_id: int, device: Device) -> list[Tensor]:
        if levels := self._resident_levels.get(image_id):
            return levels
        if self._remaining_bytes is None:
            self._remaining_bytes = _MAX_GPU_MEMORY_FRACTION * device.count_free_gpu_bytes()
        levels = self._source[image_id]
        if (byte_count := sum(level.nbytes for level in levels)) <= self._remaining_bytes:
            self._remaining_bytes -= byte_count
            levels = self._resident_levels[image_id] = list(map(device.move_tensor, levels))
        return levels
