"""Detects the sources that contradict the others, from their predictions on a sample of the images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import median

import torch
from torch import Tensor

from ucda.common.data.class_map import Groups, find_common_partition
from ucda.common.errors import UserError
from ucda.server.method.confusion import Agreement

_MIN_CHANCE_DISAGREEMENT = 0.1
_MIN_KAPPA = 0.2
_MIN_FRACTION_OF_MEDIAN_KAPPA = 0.55
_COMMON_CLASS_FREQUENCY = 0.01
_DISJOINT_IOU = 0.02


@dataclass(frozen=True)
class OwnerPredictions:
    groups: Groups
    group_ids: Tensor
    """The index of each cell's predicted group, or -1 where the owner abstains."""

    @property
    def is_constant(self) -> bool:
        """Whether a single group covers at least 99.9% of the cells that have a prediction."""
        counts = self.group_ids[self.group_ids >= 0].bincount(minlength=1)
        return bool(counts.max() >= 0.999 * counts.sum())


def screen_owners(predictions: Mapping[str, OwnerPredictions], class_names: Sequence[str]) -> dict[str, str]:
    """Return the reason for excluding each outlier, by owner. Raise UserError if there is no majority."""
    conflicts = _find_conflicts(predictions, class_names)
    remaining = set(predictions)
    excluded: dict[str, str] = {}
    while True:
        reasons = {
            name: [reason for other_name, reason in conflicts[name].items() if other_name in remaining]
            for name in remaining
        }
        max_conflict_count = max(map(len, reasons.values()))
        outliers = {name for name in remaining if reasons[name] and predictions[name].is_constant}
        if not outliers and max_conflict_count > (len(remaining) - 1) / 2:
            outliers = {name for name in remaining if len(reasons[name]) == max_conflict_count}
        if not outliers:
            return excluded
        if outliers == remaining:
            first_name = min(remaining)
            raise UserError(
                f"The sources {', '.join(sorted(remaining))} contradict each other "
                f"({reasons[first_name][0]}), and there is no majority.\n"
                "Check each one's class order and preprocessing with `ucda predict`, "
                "or add a source to break the tie."
            )
        for name in sorted(outliers):
            excluded[name] = (
                "predicts one class everywhere"
                if predictions[name].is_constant
                else f"contradicts the other sources ({reasons[name][0]}); check its source file"
            )
        remaining -= outliers


def _find_conflicts(
    predictions: Mapping[str, OwnerPredictions], class_names: Sequence[str]
) -> dict[str, dict[str, str]]:
    """Map each owner to the owners that it contradicts, each with a description of the conflict."""
    agreements = {
        (first, second): _compute_agreement(predictions[first], predictions[second], len(class_names))
        for first, second in combinations(sorted(predictions), 2)
    }
    agreements = {
        pair: agreement
        for pair, agreement in agreements.items()
        if agreement.chance_disagreement >= _MIN_CHANCE_DISAGREEMENT
    }
    best_kappas = [
        max((agreement.kappa for pair, agreement in agreements.items() if name in pair), default=0)
        for name in predictions
    ]
    min_kappa = max(_MIN_KAPPA, _MIN_FRACTION_OF_MEDIAN_KAPPA * median(best_kappas))
    conflicts: dict[str, dict[str, str]] = {name: {} for name in predictions}
    for (first, second), agreement in agreements.items():
        # If both predict a class often but never on the same cells, they use its id for different classes.
        is_common = torch.minimum(*agreement.class_frequencies) > _COMMON_CLASS_FREQUENCY
        is_mismatched = is_common & (agreement.iou < _DISJOINT_IOU)
        if agreement.kappa < min_kappa:
            reason = f"agreement beyond chance: {max(0, agreement.kappa):.0%}"
        elif is_mismatched.any():
            reason = f"no overlap on the class '{class_names[int(is_mismatched.int().argmax())]}'"
        else:
            continue
        conflicts[first][second] = reason
        conflicts[second][first] = reason
    return conflicts


def _compute_agreement(first: OwnerPredictions, second: OwnerPredictions, class_count: int) -> Agreement:
    """Compare two owners on the classes that both predict, merging those that either one groups together."""
    merged_cell_ids = []
    for owner, merged_ids in zip(
        (first, second), find_common_partition(first.groups, second.groups), strict=True
    ):
        # `Agreement` skips the id `class_count`, which also fills the last entry for abstentions (-1).
        lookup_table = [class_count if merged_id is None else merged_id for merged_id in merged_ids]
        merged_cell_ids.append(torch.tensor([*lookup_table, class_count])[owner.group_ids])
    agreement = Agreement(class_count)
    agreement.add(*merged_cell_ids)
    return agreement
