"""Scoring on the validation set. The owners get its images, and its masks never leave the coordinator."""

from collections import defaultdict
from math import ceil
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ucda.common.data.array_ops import compute_argmax_uint8
from ucda.common.data.grid import STRIDE, Size, compute_grid_size
from ucda.common.data.masks import decode_mask
from ucda.common.data.supervision import VOID
from ucda.common.models.device import Device
from ucda.common.models.serialisation import load_model
from ucda.common.progress import track_progress
from ucda.server.method.confusion import ConfusionMatrix
from ucda.server.run.image_set import ImageSet
from ucda.server.run.results import TeacherScores, ValidationScore
from ucda.server.run.state import MetricRecorder
from ucda.server.stages.teacher_ensemble import TeacherEnsemble
from ucda.server.stages.training_context import TrainingContext

_MAX_SCORED_MASKS = 32


def score_teachers(
    teachers: TeacherEnsemble, validation: ImageSet, record_metric: MetricRecorder
) -> TeacherScores:
    """Score each owner, their fusion before denoising and, in round 0, the fusion without each owner."""
    owner_confusions = {name: ConfusionMatrix(validation.classes) for name in teachers.records}
    fusion_confusion = ConfusionMatrix(validation.classes)
    confusions_without = defaultdict[str, ConfusionMatrix](lambda: ConfusionMatrix(validation.classes))
    for image_id in validation.ids:
        truth = decode_mask(validation.directory.masks[image_id])
        size = validation.records[image_id].size
        predictions = teachers.read_predictions(image_id, validation)
        for (name, record), prediction in zip(teachers.records.items(), predictions, strict=True):
            # Abstention is an extra channel, whose score is above or below every logit.
            class_ids = torch.tensor([*(group[0] for group in record.groups), VOID])
            abstention_sign = torch.where(prediction.abstains, 1.0, -1.0)[:, None]
            abstention_score = abstention_sign * (1 + 2 * prediction.logits.abs().max())
            channels = upsample_argmax(torch.cat([prediction.logits, abstention_score], 1), size)
            owner_confusions[name].add(truth, class_ids[channels.int()])
        fusion_confusion.add(truth, upsample_argmax(teachers.fuse_predictions(predictions).positive, size))
        if not teachers.round_index:
            for name, fused in teachers.fuse_without_each(predictions).items():
                confusions_without[name].add(truth, upsample_argmax(fused.positive, size))
    step = teachers.round_index
    return TeacherScores(
        owners={
            name: _record_score(confusion, f"owner {name}", step, record_metric)
            for name, confusion in owner_confusions.items()
        },
        fusion=_record_score(fusion_confusion, "fusion", step, record_metric),
        fusion_without={name: _build_score(confusion) for name, confusion in confusions_without.items()},
    )


@torch.no_grad()
def score_model(
    model_directory: Path, name: str, validation: ImageSet, device: Device, record_metric: MetricRecorder
) -> ValidationScore:
    model = load_model(model_directory).move_to(device)
    confusion = ConfusionMatrix(validation.classes)
    with track_progress(f"Scoring the {name}", len(validation.ids)) as advance:
        for image_id in validation.ids:
            class_ids = model.predict_class_ids(validation.read_pixels(image_id)[None])[0]
            confusion.add(decode_mask(validation.directory.masks[image_id]), class_ids)
            advance()
    class_count = len(validation.classes)
    counts = confusion.counts[:class_count, :class_count].tolist()
    return _record_score(confusion, name, 0, record_metric).model_copy(update={"confusion": counts})


@torch.no_grad()
def score_on_masks(context: TrainingContext, model_directory: Path) -> ValidationScore:
    """Score a model on a sample of a derived run's labelled images."""
    target = context.target
    masks = context.directory.inputs.masks
    image_ids = masks.list_ids()
    model = load_model(model_directory).move_to(context.device)
    features = context.open_feature_reader(model)
    confusion = ConfusionMatrix(target.classes)
    for image_id in image_ids[:: ceil(len(image_ids) / _MAX_SCORED_MASKS)]:
        levels = features.read_batch(image_id) if features else []
        class_ids = model.predict_class_ids(target.read_pixels(image_id)[None], features=levels)[0]
        confusion.add(decode_mask(masks[image_id]), class_ids)
    return _build_score(confusion)


def upsample_argmax(cell_scores: Tensor, size: Size) -> Tensor:
    """Upsample scores (cells, N) to an image of `size`, and return the best channel of each pixel."""
    planes = cell_scores.T.reshape(1, -1, *compute_grid_size(size))
    planes = interpolate(planes.contiguous(), scale_factor=STRIDE, mode="bilinear")
    return compute_argmax_uint8(planes[0], 0)[: size[0], : size[1]]


def _record_score(
    confusion: ConfusionMatrix, name: str, step: int, record_metric: MetricRecorder
) -> ValidationScore:
    record_metric(f"validation mIoU/{name}", step, confusion.compute_miou())
    return _build_score(confusion)


def _build_score(confusion: ConfusionMatrix) -> ValidationScore:
    return ValidationScore(
        miou=round(confusion.compute_miou(), 2),
        iou={class_name: iou and round(iou, 2) for class_name, iou in confusion.compute_iou().items()},
    )
