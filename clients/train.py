"""Eq. 4: training a source model on labelled images."""

from collections.abc import Sequence
from pathlib import Path

from ucda.common.training.crop_dataset import CropDataset
from ucda.common.training.objective import CollaborativeObjective, LossWeights
from ucda.common.training.trainer import Trainer


def train_supervised(
    trainer: Trainer,
    dataset: CropDataset,
    class_weights: Sequence[float],
    checkpoint_path: Path,
    save_interval: int,
) -> None:
    """Train `trainer.model` with cross-entropy alone, resuming from `checkpoint_path`."""
    classes = trainer.model.classes
    loss_weights = LossWeights(cross_entropy=1, positive=0, negative=0)
    class_map = trainer.model.match_classes(classes)
    objective = CollaborativeObjective.create(class_map, len(classes), loss_weights, class_weights)
    trainer.fit_with_checkpoints("Training", dataset, objective, checkpoint_path, save_interval)
