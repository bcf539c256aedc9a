"""The dataset and the objective that distil a teacher's soft labels into a student with a context branch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ucda.common.data.array_ops import normalise_sum
from ucda.common.models.segmenter import Segmenter
from ucda.common.models.student import RealtimeStudent, Student
from ucda.common.store import Store
from ucda.common.training.augmented_crops import AugmentedCropDataset, SoftBatch
from ucda.common.training.distributed import compute_loss_denominator
from ucda.server.stages.feature_cache import FeatureCache
from ucda.server.stages.training_context import TrainingContext

# The teacher's probabilities are raised to this power, so that the student does not learn its hesitation.
_SHARPENING_POWER = 2
_MAX_PASTED_CLASS_FREQUENCY = 0.015


@dataclass(frozen=True)
class SoftLabelObjective:
    class_weights: Sequence[float]
    """Empty for equal weights."""

    def __call__(self, model: Segmenter, batch: SoftBatch) -> Tensor:
        logits = model.compute_grid_logits(batch.images, batch.frame_size, features=batch.features)
        coverage = batch.probabilities.sum(1, keepdim=True)
        targets = coverage * normalise_sum(batch.probabilities**_SHARPENING_POWER, 1)
        weights = model.device.move_tensor(torch.tensor(self.class_weights or [1.0]))[:, None, None]
        loss = -(weights * targets * logits.log_softmax(1)).sum()
        return loss / compute_loss_denominator(coverage.sum())


def create_realtime_dataset(
    context: TrainingContext,
    model: Segmenter,
    supervision: Store,
    image_ids: range,
    class_frequencies: Sequence[float],
    seed: int,
) -> AugmentedCropDataset:
    """Cache the context branch's features of every image, and return the crops that reuse them."""
    net = model.net
    assert isinstance(net, RealtimeStudent)
    context_net = Student(net.context, len(model.classes))
    context_net.size_multiple = net.size_multiple
    context_model = Segmenter(context_net, model.classes, model.preprocessing)
    target = context.target
    cache = FeatureCache(
        context.cache_config, target.images, target.list_sizes(image_ids), lambda: context_model
    )
    cache.evict_other_features()
    settings = context.settings
    dataset = AugmentedCropDataset(
        target.images,
        supervision,
        len(model.classes),
        settings.distil,
        seed,
        features=cache.prepare_training_reader(),
        ids=image_ids,
        rare_class_fraction=settings.rare_class_sampling,
    )
    dataset.pasted_class_ids = [
        class_id
        for class_id, frequency in enumerate(class_frequencies)
        if frequency < _MAX_PASTED_CLASS_FREQUENCY
    ]
    return dataset
