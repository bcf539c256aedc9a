"""The probabilities with which a review asks about a frame, and about a cell in it.

A pixel's influence on mIoU is inversely proportional to the area of its true class. The sampling follows the
influence that the pseudo-labels lead one to expect, and never gives a cell probability zero.
"""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from ucda.common.data.array_ops import normalise_sum

_MIN_CLASS_FREQUENCY = 2e-3
# Slightly above the optimal 2 for equal IoUs, because rare classes have the lower ones.
_RARITY_EXPONENT = 2.25
_UNIFORM_FRAME_FRACTION = 0.25
_UNIFORM_CELL_FRACTION = 0.1
# Window side in cells → weight. Most errors lie beside a region of the true class.
_NEIGHBOURHOOD_WEIGHTS = {1: 0.6, 3: 0.2, 9: 0.15}
_SOURCE_WEIGHT = 0.05


def average_neighbourhood(planes: Tensor, side: int) -> Tensor:
    """Return the mean of `planes` (N, h, w) over a square of `side` cells around each cell."""
    for window in ((side, 1), (1, side)):
        padding = (window[0] // 2, window[1] // 2)
        planes = avg_pool2d(planes, window, 1, padding, count_include_pad=False)
    return planes


def _compute_squared_influence(class_frequencies: Tensor) -> Tensor:
    return class_frequencies.clamp(min=_MIN_CLASS_FREQUENCY) ** -_RARITY_EXPONENT


def compute_frame_probabilities(class_counts: Tensor, cell_counts: Tensor) -> Tensor:
    """Return (F,), from each frame's pseudo-labelled cells by class (F, C) and all of its cells (F,)."""
    class_frequencies = normalise_sum(class_counts.sum(0).double(), 0)
    influence = class_counts.double() @ _compute_squared_influence(class_frequencies).sqrt()
    return _mix_with_uniform(influence, cell_counts.double(), _UNIFORM_FRAME_FRACTION)


def compute_cell_probabilities(
    pseudo_labels: Tensor, source_probabilities: Tensor | None, class_frequencies: Tensor, is_ignored: Tensor
) -> Tensor:
    """Return (h, w), from class probabilities (C, h, w). Only the cells in `is_ignored` get zero."""
    squared_influence = _compute_squared_influence(class_frequencies).float()
    expected = torch.tensordot(squared_influence, pseudo_labels, 1)[None]
    smoothed = torch.stack(
        [weight * average_neighbourhood(expected, side)[0] for side, weight in _NEIGHBOURHOOD_WEIGHTS.items()]
    ).sum(0)
    if source_probabilities is not None:
        smoothed += _SOURCE_WEIGHT * torch.tensordot(squared_influence, source_probabilities, 1)
    is_eligible = (~is_ignored).double()
    return _mix_with_uniform(smoothed.sqrt() * is_eligible, is_eligible, _UNIFORM_CELL_FRACTION)


def _mix_with_uniform(influence: Tensor, areas: Tensor, uniform_fraction: float) -> Tensor:
    mixed = torch.lerp(influence / influence.sum().clamp(min=1e-12), areas / areas.sum(), uniform_fraction)
    return mixed / mixed.sum()
