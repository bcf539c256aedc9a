"""How far the guide may correct the fused pseudo-labels, class by class. The docs call this cleaning."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import exp

import torch
from torch import Tensor

from ucda.common.data.array_ops import compute_argmax_uint8
from ucda.common.data.class_map import Groups
from ucda.server.method.confusion import Agreement

# Up to this stability an owner gets the full strength, which falls exponentially above it.
_WEAK_OWNER_STABILITY = 0.66
_STRENGTH_DECAY = 12
_MIN_STRENGTH_FRACTION = 1 / 6
# The guide is overconfident far from a prototype, so its log-odds are limited to this.
_MAX_GUIDE_LOG_ODDS = 18
_MIN_PROTOTYPE_CELLS = 100
_MIN_SURVIVING_FRACTION = 0.4
_MAX_GROWTH = 4


def compute_strength_fraction(stability: float) -> float:
    """Return how much correction an owner's predictions need, as a fraction of a weak owner's."""
    return min(1, max(_MIN_STRENGTH_FRACTION, exp(-_STRENGTH_DECAY * (stability - _WEAK_OWNER_STABILITY))))


def compute_strength_fractions(
    stability: Mapping[str, float], groups: Mapping[str, Groups], class_count: int
) -> Tensor:
    """Return each class's fraction of the full strength (C,), from the most stable owner that predicts it.

    A group counts only for its typical class, so a stable owner of a few coarse classes protects only those.
    """
    fractions = torch.ones(class_count)
    for name, owner_groups in groups.items():
        class_ids = [group[0] for group in owner_groups]
        fractions[class_ids] = fractions[class_ids].clamp(
            max=compute_strength_fraction(stability.get(name, 0))
        )
    return fractions


@dataclass(frozen=True)
class Correction:
    """Adds the guide's logits to the fused log-probabilities, within each class's limits."""

    strengths: Tensor
    """The weight of the guide on the cells that were fused as each class, (C,). At 0 they do not change."""
    may_grow: Tensor
    """Whether the guide may give each class further cells, (C,) bool."""

    @classmethod
    def create(cls, strengths: Tensor, cell_counts: Tensor) -> "Correction":
        """A class with too few fused cells for a reliable prototype keeps them all."""
        return cls(strengths * (cell_counts >= _MIN_PROTOTYPE_CELLS), torch.ones_like(strengths).bool())

    def __call__(self, log_probabilities: Tensor, guide_logits: Tensor) -> Tensor:
        """Return the corrected probabilities. All three are (C, cells), and void cells stay zero."""
        class_ids = compute_argmax_uint8(log_probabilities, 0).long()
        guide_logits = guide_logits - guide_logits.gather(0, class_ids[None])
        max_logits = torch.where(self.may_grow, torch.inf, 0).to(class_ids.device)
        guide_logits = guide_logits.clamp(max=max_logits[:, None])
        guide_logits = (guide_logits - guide_logits.amax(0)).clamp(min=-_MAX_GUIDE_LOG_ODDS)
        return (
            (log_probabilities + self.strengths.to(class_ids.device)[class_ids] * guide_logits)
            .softmax(0)
            .nan_to_num(0)
        )

    def restrict(self, agreement: Agreement, owner_cell_counts: Tensor) -> "Correction | None":
        """Return a correction that spares the classes that this one harmed, or None if it harmed none.

        `agreement` compares the fused labels with the corrected ones. `owner_cell_counts` (C,) is the largest
        area that any owner gives each class. Both signs mean that a prototype has drifted to other objects.
        """
        counts = agreement.counts
        is_erased = (counts.diagonal() < _MIN_SURVIVING_FRACTION * counts.sum(1)) & (self.strengths > 0)
        is_inflated = (counts.sum(0) > _MAX_GROWTH * owner_cell_counts) & self.may_grow
        if not (is_erased.any() or is_inflated.any()):
            return None
        return replace(self, strengths=self.strengths * ~is_erased, may_grow=self.may_grow & ~is_inflated)
