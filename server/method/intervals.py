"""Scores with 95% intervals, from the replicates of a Bayesian bootstrap."""

from collections.abc import Sequence
from math import isnan

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

REPLICATE_COUNT = 1000
_STANDARD_ERRORS = 2
_MIN_FRAMES = 5

Interval = tuple[float, float]


class Estimate(BaseModel):
    """One model's scores, 0-100."""

    model_config = ConfigDict(frozen=True)

    model: str
    miou: float
    interval: Interval | None = None
    """The 95% interval of `miou`."""
    iou: dict[str, float | None]
    """Class → its IoU; None for a class that the ground truth lacks."""
    iou_intervals: dict[str, Interval] = Field(default_factory=dict)


class Difference(BaseModel):
    """A difference in mIoU between two models on the same pixels."""

    model_config = ConfigDict(frozen=True)

    value: float
    interval: Interval | None = None


def compute_interval(replicates: Tensor, minimum: float = 0) -> Interval:
    """`replicates` (1 + B,) starts with the point estimate, which the interval always includes."""
    estimate = float(replicates[0])
    centre = float(replicates[1:].mean())
    margin = _STANDARD_ERRORS * float(replicates[1:].std())
    low = max(minimum, min(estimate, centre - margin))
    high = min(100, max(estimate, centre + margin))
    return round(low, 2), round(high, 2)


def summarise_difference(replicates: Tensor) -> Difference:
    return Difference(value=round(float(replicates[0]), 2), interval=compute_interval(replicates, -100))


def summarise_replicates(model: str, iou: Tensor, class_names: Sequence[str]) -> Estimate:
    """`iou` (1 + B, C) starts with the point estimate, and is NaN for a class that is not scored."""
    columns = {
        name: column for name, column in zip(class_names, iou.T, strict=True) if not isnan(column[0].item())
    }
    miou = iou.nanmean(1)
    return Estimate(
        model=model,
        miou=round(float(miou[0]), 2),
        interval=compute_interval(miou),
        iou={name: round(float(columns[name][0]), 2) if name in columns else None for name in class_names},
        iou_intervals={name: compute_interval(column) for name, column in columns.items()},
    )


def draw_bootstrap_weights(rng: np.random.Generator, item_count: int) -> Tensor:
    """Return (1 + B, items). The first row is all ones, and gives the point estimate."""
    weights = torch.from_numpy(rng.standard_exponential((1 + REPLICATE_COUNT, item_count), np.float32))
    weights[0] = 1
    return weights


def estimate_from_frames(model: str, overlaps: Tensor, class_names: Sequence[str]) -> Estimate:
    """Resample whole frames. `overlaps` (F, 3, C) has each frame's intersection, union and true area.

    Too few frames say nothing about the variation between frames, so they give no interval.
    """
    weights = draw_bootstrap_weights(np.random.default_rng(0), len(overlaps)).double()
    intersections, unions, areas = torch.tensordot(weights, overlaps.double(), 1).unbind(1)
    iou = (100 * intersections / unions).where(areas > 0, torch.nan)
    estimate = summarise_replicates(model, iou, class_names)
    frame_counts = dict(zip(class_names, overlaps[:, 2].count_nonzero(0).tolist(), strict=True))
    iou_intervals = {
        name: interval
        for name, interval in estimate.iou_intervals.items()
        if frame_counts[name] >= _MIN_FRAMES
    }
    interval = estimate.interval if len(overlaps) >= _MIN_FRAMES else None
    return estimate.model_copy(update={"interval": interval, "iou_intervals": iou_intervals})
