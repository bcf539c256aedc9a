"""Sliding-window inference, for frames that are too large for one forward pass."""

from dataclasses import dataclass
from itertools import pairwise, product
from math import prod, sqrt

import torch
from torch import Tensor

from ucda.common.data.class_map import ClassMap
from ucda.common.data.grid import Size
from ucda.common.models.segmenter import Segmenter

_MAX_INPUT_SIDE = 2048
_MAX_LOGIT_COUNT = 2**28
_STRIDE_MULTIPLE = 32


@dataclass(frozen=True)
class _Window:
    """One window along one axis of the frame."""

    input_slice: slice
    output_slice: slice
    """The part that is nearer to this window's centre than to another's."""

    @property
    def relative_output_slice(self) -> slice:
        offset = self.input_slice.start
        return slice(self.output_slice.start - offset, self.output_slice.stop - offset)


def predict_in_windows(
    model: Segmenter, pixels: Tensor, class_map: ClassMap, window_side: int | None, scale: float = 1
) -> Tensor:
    """Return the class ids (B, H, W) of images (B, 3, H, W). By default a frame is one window if it fits."""
    frame_size = (pixels.shape[-2], pixels.shape[-1])
    window_side = window_side or _compute_window_side(model, frame_size, scale)
    class_ids = torch.empty(len(pixels), *frame_size, dtype=torch.uint8)
    for rows, columns in product(*(_list_windows(length, window_side) for length in frame_size)):
        window_pixels = pixels[..., rows.input_slice, columns.input_slice]
        window_ids = model.predict_class_ids(window_pixels, frame_size, class_map, scale=scale)
        kept_ids = window_ids[:, rows.relative_output_slice, columns.relative_output_slice]
        class_ids[:, rows.output_slice, columns.output_slice] = kept_ids
    return class_ids


def _compute_window_side(model: Segmenter, frame_size: Size, scale: float) -> int:
    max_side = min(
        _MAX_INPUT_SIDE / (scale * model.compute_scale(frame_size)),
        sqrt(_MAX_LOGIT_COUNT / len(model.classes)),
    )
    # Upsampling in bands takes a matrix that grows with the square of the height.
    if prod(frame_size) <= max_side**2 and frame_size[0] <= 4 * max_side:
        return max(frame_size)
    return max(64, int(max_side))


def _list_windows(length: int, side: int) -> list[_Window]:
    """The windows overlap by at least a quarter."""
    stride = max(1, 3 * side // 4 // _STRIDE_MULTIPLE) * _STRIDE_MULTIPLE
    starts = [*range(0, length - side, stride), max(0, length - side)]
    boundaries = [0, *((first + side + second) // 2 for first, second in pairwise(starts)), length]
    return [
        _Window(slice(start, start + side), slice(*output_range))
        for start, output_range in zip(starts, pairwise(boundaries), strict=True)
    ]
