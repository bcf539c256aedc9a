"""Ranking the owners without labels: by their fit to the guide's features, and by their stability."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ucda.common.data.class_map import Groups, find_common_partition
from ucda.server.method.confusion import Agreement
from ucda.server.method.linear_probe import Moments, compute_probe_r2

_CLASS_FREQUENCY_POWER = 0.25


@dataclass(frozen=True)
class OwnerMoments:
    """The probe's statistics for one owner's G groups, from which those of any merged groups follow."""

    groups: Groups
    features: Tensor
    """As `Moments.features`."""
    labels: Tensor
    """As `Moments.labels`, (D + 1, G)."""
    label_products: Tensor
    """Σ t tᵀ, (G, G)."""

    def compute_r2(self, merged_ids: list[int | None] | None = None) -> Tensor:
        """Return the R² of each group or, with `merged_ids` for the groups, of each merged class."""
        if merged_ids is None:
            return compute_probe_r2(Moments(self.features, self.labels, self.label_products.diagonal()))
        columns = sorted({merged_id for merged_id in merged_ids if merged_id is not None})
        merge = torch.tensor(
            [[merged_id == column for column in columns] for merged_id in merged_ids], dtype=torch.float64
        )
        squares = (merge.T @ self.label_products @ merge).diagonal()
        return compute_probe_r2(Moments(self.features, self.labels @ merge, squares))


def compute_relative_fit(moments: Mapping[str, OwnerMoments]) -> dict[str, float]:
    """Return each owner's lowest ratio of its fit to another owner's, at most 1.

    Each pair is compared on the classes that both distinguish, so few or coarse classes give no advantage.
    """

    def compute_ratio(owner: OwnerMoments, other: OwnerMoments) -> float:
        merged_ids, other_merged_ids = find_common_partition(owner.groups, other.groups)
        other_fit = float(other.compute_r2(other_merged_ids).sum())
        return float(owner.compute_r2(merged_ids).sum()) / other_fit if other_fit > 0 else 1.0

    return {
        name: min([1.0, *(compute_ratio(owner, other) for other in moments.values() if other is not owner)])
        for name, owner in moments.items()
    }


def compute_weighted_iou(agreement: Agreement) -> float:
    """Return a mean IoU, 0-1, in which a class that the first prediction hardly has counts for little.

    Unlike the plain mean, it changes little with the number of rare classes in the class set.
    """
    weights = agreement.class_frequencies[0] ** _CLASS_FREQUENCY_POWER
    return float((weights * agreement.iou.nan_to_num()).sum() / weights.sum().clamp(min=1e-9))
