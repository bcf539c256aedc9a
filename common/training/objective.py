"""Eq. 9 as a training objective, and its class weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import dropout2d

from ucda.common.config import Config
from ucda.common.data.class_map import ClassMap, build_membership_matrix
from ucda.common.data.nested_tensors import map_tensors
from ucda.common.models.segmenter import Segmenter
from ucda.common.training.crop_dataset import Batch
from ucda.common.training.losses import compute_collaborative_loss

_MIN_CLASS_FREQUENCY = 1e-3


class LossWeights(Config):
    cross_entropy: float = Field(0.8, ge=0)
    """λ_ce, the weight of the cross-entropy on confident cells (Eq. 6)."""
    positive: float = Field(0.1, ge=0)
    """λ_p, the weight of the positive loss on uncertain cells (Eq. 7)."""
    negative: float = Field(0.1, ge=0)
    """λ_n, the weight of the negative loss on uncertain cells (Eq. 8)."""


@dataclass(frozen=True)
class CollaborativeObjective:
    """Eq. 9 over the class groups that the model predicts."""

    class_map: ClassMap
    membership: Tensor
    """(groups, target classes): 1 where the group holds the class."""
    loss_weights: LossWeights
    group_weights: Tensor | None
    feature_dropout: float = 0
    """The channel dropout probability of a batch's cached features."""

    @classmethod
    def create(
        cls,
        class_map: ClassMap,
        class_count: int,
        loss_weights: LossWeights,
        class_weights: Sequence[float] = (),
    ) -> "CollaborativeObjective":
        group_weights = None
        if class_weights:  # a group gets the weight of its most frequent class
            group_weights = torch.tensor(
                [min(class_weights[class_id] for class_id in group) for group in class_map.groups],
                dtype=torch.float32,
            )
        return cls(
            class_map, build_membership_matrix(class_map.groups, class_count), loss_weights, group_weights
        )

    def __call__(self, model: Segmenter, batch: Batch) -> Tensor:
        move_tensor = model.device.move_tensor
        # On a GPU, the projection would have to wait for the shapes that depend on the data.
        target = map_tensors(batch.target.project_onto_groups(self.membership), move_tensor)
        group_weights = None if self.group_weights is None else move_tensor(self.group_weights)
        features = [dropout2d(level, self.feature_dropout) for level in batch.features]
        logits = model.compute_grid_logits(batch.images, batch.frame_size, features=features)
        group_logits = self.class_map.merge_logits(logits).movedim(1, -1)
        return compute_collaborative_loss(
            group_logits, target, **self.loss_weights.model_dump(), class_weights=group_weights
        )


def compute_class_weights(class_frequencies: Sequence[float], power: float) -> list[float]:
    """Return frequency ** -power for each class, scaled to a mean of 1 per cell. Empty if `power` is 0."""
    if not power:
        return []
    weights = [max(frequency, _MIN_CLASS_FREQUENCY) ** -power for frequency in class_frequencies]
    mean = sum(frequency * weight for frequency, weight in zip(class_frequencies, weights, strict=True))
    return [weight / mean for weight in weights]
