"""Winograd's F(4×4, 3×3) convolution (Lavin and Gray, 2016), which needs a quarter of the multiplications.

PyTorch has no such kernel for the CPU. Each transform is a sparse matrix that is applied along one axis, so
`embedding_bag` computes it, padding and cropping included, and its gradient is the transposed matrix.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import ceil, prod
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

TILE_SIDE = 4

# In inference, this many tiles are computed at a time, so that the intermediate arrays stay in the cache.
_CHUNK_TILES = 384

type _Operand = Literal["input", "kernel", "output"]
# The coefficients of a tile's values along one axis, at each of the six interpolation points.
_COEFFICIENTS: dict[_Operand, list[list[float]]] = {
    "input": [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    "kernel": [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ],
    "output": [[1, 0, 0, 0], [1, 1, 1, 1], [1, -1, 1, -1], [1, 2, 4, 8], [1, -2, 4, -8], [0, 0, 0, 1]],
}
_POINT_COUNT = 6


@dataclass(frozen=True)
class _AxisTransform:
    """Maps values (outer_count, length, N) to (points, outer_count, tiles, N), or back if transposed."""

    operand: _Operand
    outer_count: int
    length: int
    tile_starts: range
    """The position of each tile's first value. A value outside the axis is zero."""

    @property
    def row_count(self) -> int:
        return _POINT_COUNT * self.outer_count * len(self.tile_starts)

    @property
    def column_count(self) -> int:
        return self.outer_count * self.length


@lru_cache(maxsize=256)
@torch.inference_mode(False)  # the cached matrix is also used in training
def _build_sparse_matrix(transform: _AxisTransform, is_transposed: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the column indices, row offsets and values of the matrix in CSR format."""
    tile_matrix = torch.tensor(_COEFFICIENTS[transform.operand], dtype=torch.float32)
    tile_count = len(transform.tile_starts)
    points, taps = tile_matrix.nonzero(as_tuple=True)
    outer = torch.arange(transform.outer_count)[:, None, None]
    tiles = torch.arange(tile_count)[:, None]
    positions = torch.tensor(transform.tile_starts)[:, None] + taps
    is_inside = (positions >= 0) & (positions < transform.length)
    rows = ((points * transform.outer_count + outer) * tile_count + tiles).masked_select(is_inside)
    columns = (outer * transform.length + positions).masked_select(is_inside)
    values = tile_matrix[points, taps].expand(transform.outer_count, 1, -1).masked_select(is_inside)
    if is_transposed:
        rows, columns = columns, rows
    order = rows.argsort(stable=True)
    row_count = transform.column_count if is_transposed else transform.row_count
    offsets = pad(rows.bincount(minlength=row_count).cumsum(0), (1, 0))
    return columns[order].int(), offsets.int(), values[order]


class _SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, transform: _AxisTransform, is_transposed: bool) -> Tensor:
        context.arguments = (values.shape, transform, not is_transposed)
        indices, offsets, weights = _build_sparse_matrix(transform, is_transposed)
        table_length = transform.row_count if is_transposed else transform.column_count
        table = values.detach().contiguous().view(table_length, -1)
        return embedding_bag(
            indices, table, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
        )

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        shape, *arguments = context.arguments
        return _SparseProduct.apply(gradient, *arguments).view(shape), None, None


def _list_axis_transforms(operand: _Operand, shape: Sequence[int], rows: range) -> list[_AxisTransform]:
    """Return the vertical and the horizontal transform of `shape` (B, H, W), for the output's `rows`."""
    count, height, width = shape
    padding = int(operand == "input")
    row_starts, column_starts = (
        range(axis.start - padding, axis.stop - padding, TILE_SIDE) for axis in (rows, range(width))
    )
    vertical = _AxisTransform(operand, count, height, row_starts)
    return [vertical, _AxisTransform(operand, vertical.row_count, width, column_starts)]


def _transform_to_points(operand: _Operand, values: Tensor, rows: range) -> Tensor:
    """Map `values` (B, H, W, C) to (36, B × tiles, C)."""
    channel_count = values.shape[3]
    for transform in _list_axis_transforms(operand, values.shape[:3], rows):
        values = _SparseProduct.apply(values, transform, False)
    return values.view(_POINT_COUNT**2, -1, channel_count)


def _convolve_rows(pixels: Tensor, kernel_points: Tensor, rows: range) -> Tensor:
    """Return those `rows` of the convolution of `pixels` (B, H, W, C)."""
    shape = (len(pixels), len(rows), pixels.shape[2])
    values = _transform_to_points("input", pixels, rows) @ kernel_points.mT
    for transform in reversed(_list_axis_transforms("output", shape, range(len(rows)))):
        values = _SparseProduct.apply(values, transform, True)
    return values.view(*shape, -1)


def _convolve_in_chunks(pixels: Tensor, kernel_points: Tensor) -> Tensor:
    """A chunk is several small images, or a band of rows of a large one."""
    count, height, width, _ = pixels.shape
    band_height = TILE_SIDE * ceil(_CHUNK_TILES / ceil(width / TILE_SIDE))
    batch_size = max(1, band_height // height)
    result = pixels.new_empty(count, height, width, kernel_points.shape[1])
    for start, top in product(range(0, count, batch_size), range(0, height, band_height)):
        images = slice(start, start + batch_size)
        bottom = min(height, top + band_height)
        halo_top = max(0, top - 1)
        rows = range(top - halo_top, bottom - halo_top)
        result[images, top:bottom] = _convolve_rows(
            pixels[images, halo_top : bottom + 1], kernel_points, rows
        )
    return result


def count_tiles(planes: Tensor) -> int:
    return len(planes) * prod(ceil(side / TILE_SIDE) for side in planes.shape[2:])


def convolve_3x3(planes: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    """Return `conv2d(planes, kernel, bias, padding=1)` in float32, in the channels-last format."""
    pixels = planes.permute(0, 2, 3, 1)
    kernel_points = _transform_to_points("kernel", kernel.permute(0, 2, 3, 1), range(3))
    if torch.is_grad_enabled():  # each slice's gradient would be as large as the whole input
        result = _convolve_rows(pixels, kernel_points, range(pixels.shape[1]))
    else:
        result = _convolve_in_chunks(pixels, kernel_points)
    return (result if bias is None else result + bias).permute(0, 3, 1, 2)
