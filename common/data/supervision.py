"""Training targets: a class id for each confident cell, and two distributions for each uncertain cell."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ucda.common.data.array_ops import normalise_sum
from ucda.common.data.grid import STRIDE

VOID = 255


@dataclass(frozen=True)
class Supervision:
    label: Tensor
    """The class ids Y_p, (...) uint8, with VOID on cells that the loss ignores."""
    uncertain: Tensor
    """The uncertainty mask M_l, (...) bool. It is never set on a void cell."""
    positive: Tensor
    """The positive distribution σ(L_p) of the U uncertain cells in row-major order, (U, C)."""
    negative: Tensor
    """The negative distribution σ(L_n) of the same cells, (U, C)."""

    @classmethod
    def from_mask(cls, mask: Tensor, class_count: int) -> "Supervision":
        """Downsample a ground-truth mask (H, W) to the grid. Each cell takes the label at its centre."""
        rows, columns = (
            (torch.arange(0, side, STRIDE) + STRIDE // 2).clamp(max=side - 1) for side in mask.shape
        )
        label = mask[rows][:, columns]
        empty_distribution = torch.zeros(0, class_count)
        return cls(label, torch.zeros_like(label, dtype=torch.bool), empty_distribution, empty_distribution)

    @classmethod
    def stack(cls, items: Sequence["Supervision"]) -> "Supervision":
        return cls(
            torch.stack([item.label for item in items]),
            torch.stack([item.uncertain for item in items]),
            torch.cat([item.positive for item in items]),
            torch.cat([item.negative for item in items]),
        )

    def gather_cells(self, cell_indices: Tensor) -> "Supervision":
        """Return the supervision at the flat `cell_indices`, in their shape, such as for a crop or a flip."""
        uncertain = self.uncertain.take(cell_indices)
        row_by_cell = self.uncertain.flatten().cumsum(0) - 1
        rows = row_by_cell[cell_indices[uncertain]]
        return Supervision(self.label.take(cell_indices), uncertain, self.positive[rows], self.negative[rows])

    def compute_probabilities(self) -> Tensor:
        """Return (cells, C): one-hot on confident cells, `positive` on uncertain ones, zero on void ones."""
        one_hot = (
            self.label.flatten()[:, None] == torch.arange(self.positive.shape[1], device=self.label.device)
        ).float()
        return one_hot.index_put_((self.uncertain.flatten(),), self.positive)

    def project_onto_groups(self, membership: Tensor) -> "Supervision":
        """Map classes to the groups of `membership` (G, C). A cell whose class has no group becomes void."""
        if torch.equal(membership, torch.eye(membership.shape[1])):
            return self
        group_by_class = torch.full((VOID + 1,), VOID, dtype=torch.uint8)
        group_indices, class_ids = membership.nonzero(as_tuple=True)
        group_by_class[class_ids] = group_indices.to(torch.uint8)
        label = group_by_class[self.label.long()]
        has_group = label != VOID
        row_mask = has_group[self.uncertain]
        positive, negative = (
            normalise_sum(probabilities[row_mask] @ membership.T, -1)
            for probabilities in (self.positive, self.negative)
        )
        return Supervision(label, self.uncertain & has_group, positive, negative)


def is_uncertain(positive: Tensor, threshold: float) -> Tensor:
    """Return the mask M_l (...) of where the maximum of σ(L_p) (..., C) is below `threshold` (Eq. 5)."""
    return positive.movedim(-1, 0).amax(0) < threshold
