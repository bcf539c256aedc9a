"""Stronger owners for the benchmarks: a source that is fine-tuned on some of a target's masks."""

from pathlib import Path

import torch

from ucda.clients.source_file import Source
from ucda.common.atomic_io import write_toml
from ucda.common.config import read_toml
from ucda.common.data.classes import ClassSet
from ucda.common.data.labelled_dataset import LabelledDataset, store_pairs
from ucda.common.models.device import Device
from ucda.common.store import Store
from ucda.common.training.crop_dataset import CropDataset
from ucda.common.training.objective import CollaborativeObjective, LossWeights
from ucda.common.training.trainer import Trainer, TrainingConfig


def write_fine_tuned_source(
    source_file: Path,
    dataset: LabelledDataset,
    classes: ClassSet,
    step_count: int,
    output_directory: Path,
    device: Device,
) -> Path:
    """Return the source file of the fine-tuned copy, which is named after `output_directory`."""
    output_file = output_directory / "model" / "source.toml"
    if output_file.exists():
        return output_file
    images = Store(output_directory / "images")
    labels = Store(output_directory / "labels")
    store_pairs([dataset], classes, 2048, images, labels)
    config = TrainingConfig(
        steps=step_count,
        batch_size=4,
        crop=(192, 256),
        optimiser="adamw",
        backbone_lr=4e-4,
        head_lr=4e-4,
        weight_decay=0.01,
        freeze_batch_norm=True,
    )
    source = Source.read(source_file)
    model = source.load_model()
    objective = CollaborativeObjective.create(
        source.match_classes(model, classes), len(classes), LossWeights()
    )
    crops = CropDataset(images, labels, len(classes), config, seed=0, rare_class_fraction=0.75)
    with torch.enable_grad():
        Trainer(model, config, device).fit(crops, objective, step_count)
    source.save_model_copy(model, output_file.parent)
    write_toml(output_file, read_toml(output_file) | {"name": output_directory.name})
    return output_file
