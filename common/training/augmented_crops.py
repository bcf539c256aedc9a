"""Rescaled, flipped and colour-jittered crops with soft labels, for a student with a context branch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil, exp, floor, log, prod

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from ucda.common.data.grid import STRIDE, Size
from ucda.common.data.nested_tensors import map_tensors
from ucda.common.models.device import Device
from ucda.common.training.crop_dataset import CropDataset, apply_colour_jitter

_MIN_SCALE = 0.75
_MAX_SCALE = 1.5
_PASTE_PROBABILITY = 0.5
# The stride of the student's coarsest level, to a multiple of which it pads a frame.
_CONTEXT_STRIDE = 16


@dataclass(frozen=True)
class SoftBatch:
    images: Tensor
    """The crops, (B, 3, H, W) uint8."""
    frame_size: Size
    probabilities: Tensor
    """The soft labels, (B, C, H/4, W/4). They are zero on void cells."""
    features: Sequence[Tensor]
    """The context features over the crops, each (B, channels, H/16, W/16)."""


class AugmentedCropDataset(CropDataset):
    """The frozen context branch sees each whole frame once. Its features are resampled with each crop.

    The pixels of `pasted_class_ids` are also pasted from one crop onto another.
    """

    pasted_class_ids: Sequence[int] = ()

    def __getitem__(self, step: int) -> SoftBatch:  # type: ignore[override]
        rng = np.random.default_rng([self.seed, step])
        reference_id, image_ids, class_ids = self._sample_images(rng)
        frame_sizes = [self.scaled_sizes[image_id] for image_id in image_ids]
        crop_size = np.min([self.training.crop, *frame_sizes], axis=0)
        crop_size = np.maximum(2, crop_size // _CONTEXT_STRIDE) * _CONTEXT_STRIDE
        # Every rank samples the parameters of the full batch, so that all ranks' RNG streams stay equal.
        positions = [
            self._sample_positions(rng, *sample, crop_size)
            for sample in zip(image_ids, class_ids, strict=True)
        ]
        jitter = self.training.jitter
        factors = rng.uniform(1 - jitter, 1 + jitter, (len(image_ids), 5, 1, 1))
        is_pasted = torch.from_numpy(rng.random((len(image_ids), 1, 1, 1)) < _PASTE_PROBABILITY)
        rank_slice = slice(self.rank, None, self.world_size)
        crops = map(self._resample_crop, image_ids[rank_slice], positions[rank_slice])
        pixels, probabilities, *features = map(torch.stack, zip(*crops, strict=True))
        pixels = apply_colour_jitter(pixels, factors[rank_slice]).float()
        paste_mask = (probabilities[:, list(self.pasted_class_ids)].sum(1, keepdim=True) > 0.5) & is_pasted[
            rank_slice
        ]
        pixels, probabilities, *features = (
            _paste_from_neighbour(planes, paste_mask.float()) for planes in (pixels, probabilities, *features)
        )
        return SoftBatch(pixels.byte(), self.scaled_sizes[reference_id], probabilities, features)

    def move_batch(self, batch: SoftBatch, device: Device) -> SoftBatch:  # type: ignore[override]
        return map_tensors(batch, device.move_tensor)

    def _sample_positions(
        self, rng: np.random.Generator, image_id: int, class_id: int | None, crop_size: np.ndarray
    ) -> list[np.ndarray]:
        """Return the centres of the crop's pixel rows and pixel columns, in pixels of the scaled frame."""
        frame_size = np.array(self.scaled_sizes[image_id])
        scale = max(exp(rng.uniform(log(_MIN_SCALE), log(_MAX_SCALE))), *(crop_size / frame_size))
        extent = crop_size / scale
        centre = rng.random(2) * frame_size
        if class_id is not None:
            cell, grid_size = self._sample_class_cell(rng, image_id, class_id)
            centre = (cell + 0.5) / grid_size * frame_size
            centre += rng.uniform(-0.4, 0.4, 2) * extent
        start = (centre - extent / 2).clip(0, frame_size - extent)
        rows, columns = (start[axis] + (np.arange(crop_size[axis]) + 0.5) / scale for axis in (0, 1))
        return [rows, columns[::-1] if rng.random() < 0.5 else columns]

    def _resample_crop(self, image_id: int, positions: list[np.ndarray]) -> list[Tensor]:
        """Return the crop's pixels, soft labels and features, each (channels, ·, ·)."""
        pixels = self.frames.read_pixels(image_id)
        scaled_size = np.array(self.scaled_sizes[image_id])
        grid_size = self.frames.get_grid_size(image_id)
        cell_indices = torch.arange(prod(grid_size)).view(grid_size)

        def read_probabilities(rows: slice, columns: slice) -> Tensor:
            indices = cell_indices[rows, columns]
            target = self.frames.read_supervision(image_id, indices)
            return target.compute_probabilities().T.unflatten(1, indices.shape)

        cells_per_pixel = np.array(self.frame_sizes[image_id]) / scaled_size / STRIDE
        planes = [
            _resample_planes(partial(_read_window, pixels), positions, 1, np.ones(2)),
            _resample_planes(read_probabilities, positions, STRIDE, cells_per_pixel),
        ]
        padded_size = np.maximum(2, np.ceil(scaled_size / _CONTEXT_STRIDE)) * _CONTEXT_STRIDE
        for level in self.features[image_id] if self.features else []:
            read_tokens = partial(_read_window, level.permute(2, 0, 1))
            planes.append(
                _resample_planes(read_tokens, positions, _CONTEXT_STRIDE, level.shape[:2] / padded_size)
            )
        return planes


def _read_window(planes: Tensor, rows: slice, columns: slice) -> Tensor:
    return planes[:, rows, columns]


def _resample_planes(
    read_window: Callable[[slice, slice], Tensor],
    positions: list[np.ndarray],
    stride: int,
    cells_per_pixel: np.ndarray,
) -> Tensor:
    """Sample a map bilinearly at the centre of each `stride` × `stride` block of `positions`.

    `read_window` returns the map's (channels, rows, columns) for two slices, so that only those are decoded.
    """
    centres = [
        axis.reshape(-1, stride).mean(1) * factor
        for axis, factor in zip(positions, cells_per_pixel, strict=True)
    ]
    slices = [slice(max(0, floor(axis.min() - 0.5)), ceil(axis.max() + 0.5)) for axis in centres]
    window = read_window(*slices).float()
    rows, columns = (
        torch.from_numpy(2 * (axis - part.start) / length - 1).float()
        for axis, part, length in zip(centres, slices, window.shape[1:], strict=True)
    )
    grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
    return grid_sample(window[None], grid[None], padding_mode="border", align_corners=False)[0]


def _paste_from_neighbour(planes: Tensor, mask: Tensor) -> Tensor:
    """Paste each crop's `planes` (B, ·, h, w) onto the next crop, where its `mask` (B, 1, ·, ·) is 1."""
    weights = interpolate(
        mask, planes.shape[-2:], mode="area" if mask.shape[-1] > planes.shape[-1] else "bilinear"
    )
    return planes.lerp(planes.roll(1, 0), weights.roll(1, 0))
