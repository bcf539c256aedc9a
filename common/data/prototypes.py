"""Eq. 1: a class's prototype is the mean logit vector of the cells that are assigned to it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ucda.common.data.array_ops import compute_argmax_uint8


@dataclass(frozen=True)
class Prototypes:
    """Class prototypes, kept as sums and counts so that they accumulate exactly over any number of images."""

    sums: Tensor
    """The sum of the logit vectors of each class's cells, (G, G) float64 with one row per class."""
    counts: Tensor
    """The cell count of each class, (G,) int64. A class with no cells has no prototype."""

    @classmethod
    def create_empty(cls, class_count: int) -> "Prototypes":
        sums = torch.zeros(class_count, class_count, dtype=torch.float64)
        return cls(sums, torch.zeros(class_count, dtype=torch.long))

    @classmethod
    def from_logits(cls, logits: Tensor) -> "Prototypes":
        """Compute prototypes from logits (cells, G), assigning each cell to its most likely class."""
        return cls.from_image(logits.T, torch.zeros(len(logits), dtype=torch.bool))

    @classmethod
    def from_image(cls, logits: Tensor, abstentions: Tensor) -> "Prototypes":
        """Compute prototypes from logits (G, h, w), excluding the cells where `abstentions` (h, w) is set."""
        flat_logits = logits.flatten(1)
        class_count = len(logits)
        class_ids = compute_argmax_uint8(flat_logits, 0).long()
        # Abstentions accumulate in an extra class, which is then dropped.
        class_ids = class_ids.masked_fill(abstentions.flatten(), class_count)
        sums = torch.zeros(class_count, class_count + 1, dtype=torch.float64)
        sums.scatter_add_(1, class_ids.expand_as(flat_logits), flat_logits.double())
        counts = class_ids.bincount(minlength=class_count + 1)
        return cls(sums.T[:class_count].contiguous(), counts[:class_count])

    def __add__(self, other: "Prototypes") -> "Prototypes":
        return Prototypes(self.sums + other.sums, self.counts + other.counts)

    @property
    def means(self) -> Tensor:
        """The prototypes P^k, (G, G), with a row of zeros for a class that has no prototype."""
        return (self.sums / self.counts.clamp(min=1)[:, None]).float()
