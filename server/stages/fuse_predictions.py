"""Fusing the owners' predictions into each image's supervision, and the statistics of the result."""

from collections.abc import Iterator, Mapping, Sequence
from heapq import nlargest
from math import isnan
from operator import itemgetter
from statistics import median_low

import torch
from torch import Tensor

from ucda.common.data import codec
from ucda.common.data.array_ops import normalise_sum
from ucda.common.data.nested_tensors import map_tensors
from ucda.common.data.supervision import VOID, Supervision
from ucda.common.errors import UserError
from ucda.common.progress import track_progress
from ucda.common.store import Store
from ucda.server.method.confusion import Agreement
from ucda.server.method.denoising import compute_strength_fractions
from ucda.server.method.fusion import FusedPrediction, Prediction
from ucda.server.method.settings import GuideSettings
from ucda.server.run.results import FusionResult
from ucda.server.stages.denoise_labels import fit_denoiser
from ucda.server.stages.feature_cache import FeatureCache
from ucda.server.stages.teacher_ensemble import TeacherEnsemble

_DISPUTED_IMAGE_COUNT = 4


def write_supervision(
    teachers: TeacherEnsemble,
    output: Store,
    previous_supervision: Store | None,
    guide_features: FeatureCache | None,
    guide_settings: GuideSettings,
    stability: Mapping[str, float],
) -> FusionResult:
    """Store the positive and negative supervision (Eq. 3, 5) of every target image in `output`."""
    target = teachers.target
    device = teachers.device
    settings = teachers.settings
    class_names = target.classes.classes
    denoiser = None
    # Only in round 0: refined owners have already learnt from the guide, and using it twice costs accuracy.
    if guide_features and guide_settings.passes and not teachers.round_index:
        strengths = _compute_strengths(teachers, guide_settings, stability)
        denoiser = fit_denoiser(guide_features, teachers, strengths, guide_settings.passes)
    statistics = FusionStatistics(list(teachers.records), class_names)
    round_agreement = Agreement(len(class_names))

    def fuse_images() -> Iterator[tuple[int, Supervision]]:
        for image_id, predictions in teachers.stream_predictions(target.ids):
            fused = teachers.fuse_predictions(predictions)
            if denoiser:
                fused = fused.replace_probabilities(denoiser(image_id, fused.positive))
            if previous_supervision:
                previous = map_tensors(
                    target.read_supervision(previous_supervision, image_id), device.move_tensor
                )
                if settings.screen:
                    round_agreement.add(previous.label, fused.build_supervision(0).label)
                if settings.memory:
                    blended = fused.positive.lerp(previous.compute_probabilities(), settings.memory)
                    fused = fused.replace_probabilities(normalise_sum(blended, -1))
            supervision = fused.build_supervision(settings.threshold)
            statistics.add_image(image_id, predictions, fused, supervision)
            yield image_id, map_tensors(supervision, Tensor.cpu)

    def store_supervision(item: tuple[int, Supervision]) -> None:
        output[item[0]] = codec.encode_supervision(item[1])

    with track_progress("Fusing", len(target.ids)) as advance:
        for _ in device.map_on_host(store_supervision, fuse_images()):
            advance()
    return statistics.build_result(round_agreement.describe_collapse(class_names))


def _compute_strengths(
    teachers: TeacherEnsemble, settings: GuideSettings, stability: Mapping[str, float]
) -> Tensor:
    """Return the guide's weight for each class: less against a stable or a higher-resolution owner."""
    target = teachers.target
    groups = {name: record.groups for name, record in teachers.records.items()}
    guide_scale = min(1, settings.longest_side / max(median_low(target.list_sizes(target.ids))))
    owner_scale = min(1, max(record.scale for record in teachers.records.values()))
    resolution_fraction = min(1, guide_scale / owner_scale)
    return (
        settings.strength
        * resolution_fraction
        * compute_strength_fractions(stability, groups, len(target.classes))
    )


class FusionStatistics:
    """Accumulates which owner the pseudo-labels came from, and how far each owner agrees with them."""

    def __init__(self, owner_names: Sequence[str], class_names: Sequence[str]) -> None:
        self._owner_names = owner_names
        self._class_names = class_names
        self._uncertain_cell_count = 0
        self._disputed_images: list[tuple[int, float]] = []
        self._weight_sums = torch.zeros(len(owner_names), VOID + 1, dtype=torch.float64)
        self._agreements = [Agreement(len(class_names)) for _ in owner_names]
        self._predicts_class = torch.zeros(len(owner_names), len(class_names), dtype=torch.bool)

    def add_image(
        self, image_id: int, predictions: list[Prediction], fused: FusedPrediction, supervision: Supervision
    ) -> None:
        self._weight_sums.index_add_(1, supervision.label.cpu().long(), fused.weights.cpu().double())
        self._uncertain_cell_count += int(supervision.uncertain.sum())
        class_ids = torch.stack([prediction.class_ids for prediction in predictions])
        is_disputed = ((class_ids != class_ids.amin(0)) & (class_ids != VOID)).any(0)
        candidates = [*self._disputed_images, (image_id, round(float(is_disputed.float().mean()), 4))]
        self._disputed_images = nlargest(_DISPUTED_IMAGE_COUNT, candidates, key=itemgetter(1))
        for owner_index, prediction in enumerate(predictions):
            self._agreements[owner_index].add(class_ids[owner_index], supervision.label)
            single_class_groups = prediction.membership[prediction.membership.sum(1) == 1]
            self._predicts_class[owner_index] = single_class_groups.any(0).cpu()

    def build_result(self, collapse: str | None) -> FusionResult:
        class_names = self._class_names
        weight_sums = self._weight_sums[:, : len(class_names)]
        if not (cell_count := float(weight_sums.sum())):
            raise UserError(
                "Every owner abstains on every pixel. Check the classes that they map to 'ignore'."
            )
        iou = torch.stack([agreement.iou for agreement in self._agreements])
        class_frequencies = (weight_sums.sum(0) / cell_count).round(decimals=6)
        return FusionResult(
            share=_index_by_name(self._owner_names, weight_sums.sum(1) / cell_count),
            share_by_class={
                name: _index_by_name(class_names, owner_sums / weight_sums.sum(0))
                for name, owner_sums in zip(self._owner_names, weight_sums, strict=True)
            },
            pixels=dict(zip(class_names, class_frequencies.tolist(), strict=True)),
            agreement=_index_by_name(
                class_names, iou.masked_fill(~self._predicts_class, torch.nan).nanmean(0)
            ),
            disputed=[(image_id, fraction) for image_id, fraction in self._disputed_images if fraction],
            confident=round(1 - self._uncertain_cell_count / cell_count, 4),
            collapse=collapse,
        )


def _index_by_name(names: Sequence[str], values: Tensor) -> dict[str, float | None]:
    """Round the values for JSON, with None for NaN."""
    return {
        name: None if isnan(value) else round(value, 4)
        for name, value in zip(names, values.tolist(), strict=True)
    }
