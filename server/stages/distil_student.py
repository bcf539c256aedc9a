"""Eq. 10: distilling the stored supervision into the student."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ucda.common.data.array_ops import compute_argmax_uint8
from ucda.common.models.segmenter import Segmenter
from ucda.common.models.serialisation import save_model
from ucda.common.models.student import RealtimeStudent
from ucda.common.progress import logger
from ucda.common.store import Store
from ucda.common.training.objective import CollaborativeObjective, compute_class_weights
from ucda.common.training.trainer import Objective, Trainer, derive_seed
from ucda.server.method.confusion import Agreement
from ucda.server.run.image_set import ImageSet
from ucda.server.run.results import TrainingResult
from ucda.server.stages.distil_realtime import SoftLabelObjective, create_realtime_dataset
from ucda.server.stages.feature_reader import FeatureReader
from ucda.server.stages.training_context import TrainingContext


def create_distillation_task(
    context: TrainingContext,
    model: Segmenter,
    supervision: Store,
    image_ids: range,
    class_frequencies: Sequence[float],
    feature_dropout: float,
) -> tuple[Any, Objective[Any]]:
    """Return the dataset and the objective with which `model` learns `supervision`, by `[distil]`."""
    settings = context.settings
    target = context.target
    class_weights = compute_class_weights(class_frequencies, settings.balance)
    seed = derive_seed(settings.seed, 0)
    if isinstance(model.net, RealtimeStudent):
        crops = create_realtime_dataset(context, model, supervision, image_ids, class_frequencies, seed)
        return crops, SoftLabelObjective(class_weights)
    dataset = context.create_dataset(
        model, target.images, supervision, settings.distil, seed, image_ids, evict_other_features=True
    )
    objective = CollaborativeObjective.create(
        model.match_classes(target.classes), len(target.classes), settings.loss, class_weights
    )
    return dataset, replace(objective, feature_dropout=feature_dropout)


def distil_student(
    context: TrainingContext,
    create_student: Callable[[], Segmenter],
    supervision: Store,
    image_ids: range,
    class_frequencies: Sequence[float],
    is_preliminary: bool = False,
    feature_dropout: float = 0,
) -> TrainingResult:
    """Train a new student and save it. A preliminary one only pseudo-labels images for the final one."""
    settings = context.settings
    target = context.target
    if is_preliminary:
        title = "Distilling a first student"
        model_directory = context.directory.teacher_model
        checkpoint_path = model_directory / "student.pt"
    else:
        title = "Distilling"
        model_directory = context.directory.model
        checkpoint_path = context.directory.distillation_checkpoint_file

    model = create_student()
    dataset, objective = create_distillation_task(
        context, model, supervision, image_ids, class_frequencies, feature_dropout
    )
    trainer = Trainer(model, settings.distil, context.device)
    context.train_model(title, trainer, dataset, objective, checkpoint_path)
    save_model(model, settings.student, model_directory)
    features = dataset.features if isinstance(dataset.features, FeatureReader) else None
    agreement = _measure_agreement(model.eval(), target, supervision, features)
    return TrainingResult(last_loss=round(trainer.mean_loss, 4), agreement=agreement)


@torch.no_grad()
def _measure_agreement(
    model: Segmenter, target: ImageSet, supervision: Store, features: FeatureReader | None
) -> float:
    """Return the student's mIoU (0-1) against its pseudo-labels, on the sample."""
    agreement = Agreement(len(target.classes))
    for image_id in target.sample_ids:
        levels = features.read_batch(image_id) if features else []
        logits = model.compute_grid_logits(target.read_pixels(image_id)[None], features=levels)
        pseudo_labels = target.read_supervision(supervision, image_id).label
        agreement.add(pseudo_labels, compute_argmax_uint8(logits, 1).cpu())
    if collapse := agreement.describe_collapse(target.classes.classes):
        logger.warning(
            f"The student has not learnt its pseudo-labels: {collapse}. "
            "Try more distil.steps, or another --student."
        )
    return round(float(agreement.iou.nanmean().nan_to_num()), 4)
