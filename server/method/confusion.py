"""Confusion matrices for scoring predictions against labels, and for comparing two predictions.

Scores (`ConfusionMatrix`) count an abstention as a miss, while `Agreement` skips it.
"""

from collections.abc import Sequence
from statistics import mean

import numpy as np
import torch
from torch import Tensor

from ucda.common.data.array_ops import encode_run_lengths
from ucda.common.data.classes import ClassSet
from ucda.common.data.supervision import VOID
from ucda.common.errors import format_truncated_list

_MIN_KAPPA = 0.5
_MIN_CLASS_FREQUENCY = 5e-4
_COLLAPSE_FREQUENCY_RATIO = 0.1


class ConfusionMatrix:
    """Pixel counts accumulated over a whole data set, indexed (true class id, predicted class id)."""

    def __init__(self, classes: ClassSet) -> None:
        self.classes = classes.classes
        self.counts = torch.zeros(VOID + 1, VOID + 1, dtype=torch.long)

    def add(self, true_ids: Tensor, predicted_ids: Tensor) -> None:
        (rows, columns), run_lengths = encode_run_lengths(true_ids.numpy(), predicted_ids.numpy())
        np.add.at(self.counts.numpy().ravel(), rows.astype(int) * len(self.counts) + columns, run_lengths)

    def count_overlaps(self) -> Tensor:
        """Return each class's intersection, union and true area, (3, C). An abstention is a miss."""
        class_count = len(self.classes)
        class_rows = self.counts[:class_count]
        intersections = class_rows.diagonal()
        areas = class_rows.sum(1)
        return torch.stack([intersections, areas + class_rows.sum(0)[:class_count] - intersections, areas])

    def compute_iou(self) -> dict[str, float | None]:
        """Return each class's IoU in percent, or None if no label has it."""
        return {
            name: 100 * intersection / union if area else None
            for name, (intersection, union, area) in zip(
                self.classes, self.count_overlaps().T.tolist(), strict=True
            )
        }

    def compute_miou(self) -> float:
        return compute_mean_iou(self.compute_iou())


class FrameConfusionMatrix(ConfusionMatrix):
    """It also keeps the overlaps of each frame, where one call of `add` is one frame."""

    def __init__(self, classes: ClassSet) -> None:
        super().__init__(classes)
        self._running_overlaps = [self.count_overlaps()]

    def add(self, true_ids: Tensor, predicted_ids: Tensor) -> None:
        super().add(true_ids, predicted_ids)
        self._running_overlaps.append(self.count_overlaps())

    def compute_frame_overlaps(self) -> Tensor:
        """Return (frames, 3, C)."""
        return torch.stack(self._running_overlaps).diff(dim=0)


def compute_mean_iou(iou: dict[str, float | None]) -> float:
    return mean(value for value in iou.values() if value is not None)


class Agreement:
    """A confusion matrix between two predictions of the same cells. Ids outside the classes are skipped."""

    def __init__(self, class_count: int) -> None:
        self.counts = torch.zeros(class_count, class_count, dtype=torch.float64)

    def add(self, first: Tensor, second: Tensor) -> None:
        class_count = len(self.counts)
        first = first.flatten().long()
        second = second.flatten().long()
        pair_indices = (first * class_count + second)[(first < class_count) & (second < class_count)]
        self.counts += (
            torch.bincount(pair_indices, minlength=class_count**2).view(class_count, class_count).cpu()
        )

    @property
    def class_frequencies(self) -> tuple[Tensor, Tensor]:
        """The class frequencies of the first and of the second prediction, each (C,)."""
        total = self.counts.sum().clamp(min=1)
        return self.counts.sum(1) / total, self.counts.sum(0) / total

    @property
    def chance_disagreement(self) -> float:
        """The rate at which the predictions would differ by chance. Near 0, they cannot be compared."""
        return float(1 - torch.dot(*self.class_frequencies)) if self.counts.any() else 0.0

    @property
    def kappa(self) -> float:
        """Cohen's kappa: 1 is full agreement, and 0 is chance agreement."""
        disagreement = 1 - float(self.counts.trace() / self.counts.sum().clamp(min=1))
        return 1 - disagreement / self.chance_disagreement if self.chance_disagreement > 1e-9 else 1.0

    @property
    def iou(self) -> Tensor:
        """The IoU of each class (C,), or NaN for a class that is in neither prediction."""
        intersection = self.counts.diagonal()
        return intersection / (self.counts.sum(0) + self.counts.sum(1) - intersection)

    def describe_collapse(self, class_names: Sequence[str]) -> str | None:
        """Describe how the second prediction, meant to improve on the first, has collapsed; None if not."""
        frequencies_before, frequencies_after = self.class_frequencies
        is_present = frequencies_before > _MIN_CLASS_FREQUENCY
        is_lost = is_present & (frequencies_after < _COLLAPSE_FREQUENCY_RATIO * frequencies_before)
        lost_names = [class_names[class_id] for class_id in is_lost.nonzero().flatten().tolist()]
        if len(lost_names) > int(is_present.sum()) / 5:
            lost_classes = format_truncated_list(lost_names)
            return f"{lost_classes} fell below {_COLLAPSE_FREQUENCY_RATIO:.0%} of the previous frequency"
        if self.kappa < _MIN_KAPPA:
            return (
                "the agreement with the previous pseudo-labels is too low "
                f"(kappa {self.kappa:.2f}, expected at least {_MIN_KAPPA})"
            )
        return None
