"""The cell grid that logits, fusion and supervision share, and image size arithmetic."""

from math import ceil

STRIDE = 4
"""The side length of a grid cell, in pixels."""
TOKEN_PIXELS = 8
"""The side length, in pixels, of the square that one feature vector of a frozen backbone covers."""

Size = tuple[int, int]
"""A size as (height, width)."""


def compute_grid_size(image_size: Size) -> Size:
    return ceil(image_size[0] / STRIDE), ceil(image_size[1] / STRIDE)


def scale_size(size: Size, factor: float) -> Size:
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))


def compute_working_size(image_size: Size, longest_side: int) -> Size:
    """Return `image_size` scaled down, never up, so that neither side exceeds `longest_side`."""
    return scale_size(image_size, min(1, longest_side / max(image_size)))
