"""Resampling a network's output to the image or the grid.

Upsampling, cropping and pooling are all linear, so each axis reduces to one matrix.
"""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

from ucda.common.data.grid import STRIDE


@dataclass(frozen=True)
class Axis:
    """The length of one axis at each step back from the network's output to the image."""

    output: int
    padded: int
    resized: int
    image: int
    align_corners: bool = False

    @classmethod
    def create_identity(cls, length: int) -> "Axis":
        return cls(length, length, length, length)


def upsample_to_image(logits: Tensor, rows: Axis, columns: Axis) -> Tensor:
    """Upsample logits (B, N, h, w) to the padded input, crop the padding, and resize to (B, N, H, W)."""
    align_corners = rows.align_corners or columns.align_corners
    logits = interpolate(logits, (rows.padded, columns.padded), mode="bilinear", align_corners=align_corners)
    logits = logits[..., : rows.resized, : columns.resized]
    if (rows.resized, columns.resized) == (rows.image, columns.image):
        return logits
    return interpolate(logits, (rows.image, columns.image), mode="bilinear")


def _build_upsampling_matrix(axis: Axis) -> Tensor:
    """Return the (axis.image, axis.output) matrix that applies `upsample_to_image` along one axis."""
    basis = torch.eye(axis.output)[None, :, :, None]
    upsampled_basis = upsample_to_image(basis, axis, Axis.create_identity(1))
    return upsampled_basis[0, :, :, 0].T


@lru_cache(maxsize=64)
def build_grid_matrix(axis: Axis, flip: bool, device: torch.device) -> Tensor:
    """Return the (cells, axis.output) matrix that upsamples, optionally flips, and averages each cell."""
    with torch.inference_mode(False):  # the cached matrix is also used in training
        matrix = _build_upsampling_matrix(axis)
        if flip:
            matrix = matrix.flip(0)
        return avg_pool2d(matrix[None], (STRIDE, 1), ceil_mode=True)[0].contiguous().to(device)


@lru_cache(maxsize=64)
def build_band_matrices(axis: Axis, band_length: int, device: torch.device) -> list[tuple[slice, Tensor]]:
    """For each band of `band_length` pixels, return the output slice that it depends on, and its weights."""
    bands = []
    for weights in _build_upsampling_matrix(axis).split(band_length):
        nonzero_indices = weights.any(0).nonzero()
        output_slice = slice(int(nonzero_indices[0]), int(nonzero_indices[-1]) + 1)
        band_weights = weights[:, output_slice].clone(memory_format=torch.contiguous_format)
        bands.append((output_slice, band_weights.to(device)))
    return bands
