"""Fitting the guide's discriminant to the fused pseudo-labels. The docs call this cleaning."""

from collections.abc import Callable
from math import ceil, prod

import torch
from torch import Tensor

from ucda.common.data.array_ops import compute_argmax_uint8, normalise_sum
from ucda.common.data.supervision import VOID
from ucda.common.progress import logger, track_progress
from ucda.server.method.confusion import Agreement
from ucda.server.method.denoising import Correction
from ucda.server.method.linear_probe import (
    LinearDiscriminant,
    Moments,
    compute_feature_moments,
    compute_label_moments,
)
from ucda.server.run.image_set import ImageSet
from ucda.server.stages.feature_cache import FeatureCache
from ucda.server.stages.teacher_ensemble import TeacherEnsemble

Denoiser = Callable[[int, Tensor], Tensor]
"""Takes an image id and its fused probabilities (cells, C), and returns denoised probabilities."""

_MAX_SAMPLE_IMAGES = 500
# The sample's fused log-probabilities stay in memory, as float16.
_MAX_SAMPLE_VALUES = 2**27


def list_denoising_sample(target: ImageSet) -> range:
    value_count = len(target.classes) * sum(prod(target.get_grid_size(image_id)) for image_id in target.ids)
    return target.ids[:: ceil(max(len(target.ids) / _MAX_SAMPLE_IMAGES, value_count / _MAX_SAMPLE_VALUES))]


def fit_denoiser(
    features: FeatureCache, teachers: TeacherEnsemble, strengths: Tensor, pass_count: int
) -> Denoiser | None:
    """Alternately fit a discriminant to the pseudo-labels and update them. Return None if they collapse."""
    image_ids = list_denoising_sample(teachers.target)
    with track_progress("Cleaning", pass_count + 1) as advance:
        sample = _Sample(features, teachers, image_ids)
        correction = Correction.create(strengths, sample.cell_counts)
        label_moments = sample.fused_label_moments
        advance()
        for _ in range(pass_count):
            moments = Moments(sample.feature_moments, label_moments, torch.zeros(len(strengths)))
            discriminant = LinearDiscriminant.fit(moments)
            label_moments, agreement = sample.apply_denoiser(discriminant, correction)
            while restricted := correction.restrict(agreement, sample.owner_cell_counts):
                correction = restricted
                label_moments, agreement = sample.apply_denoiser(discriminant, correction)
            advance()
    if collapse := agreement.describe_collapse(teachers.target.classes.classes):
        logger.warning(f"Cleaning is not used on these images: {collapse}.")
        return None

    def denoise_probabilities(image_id: int, probabilities: Tensor) -> Tensor:
        guide_logits = features.upsample_tokens_to_cells(
            image_id, discriminant(features.read_tokens(image_id))
        )
        return correction(probabilities.T.log(), guide_logits.T).T

    return denoise_probabilities


class _Sample:
    """The fused predictions of the images on which the discriminant is fitted."""

    def __init__(self, features: FeatureCache, teachers: TeacherEnsemble, image_ids: range) -> None:
        self._features = features
        self._class_count = len(teachers.target.classes)
        self._images: dict[int, tuple[Tensor, Tensor]] = {}  # id → (log-probabilities (C, cells), class ids)
        self.feature_moments = self.fused_label_moments = torch.zeros((), dtype=torch.float64)
        self.cell_counts = owner_counts = torch.zeros((), dtype=torch.long)
        for image_id, predictions in teachers.stream_predictions(image_ids):
            fused = teachers.fuse_predictions(predictions)
            class_ids = fused.build_supervision(0).label
            self._images[image_id] = (fused.positive.T.log().half(), class_ids)
            tokens = features.read_tokens(image_id)
            self.feature_moments = self.feature_moments + compute_feature_moments(tokens)
            label_moments = self._compute_label_moments(image_id, tokens, fused.positive.T)
            self.fused_label_moments = self.fused_label_moments + label_moments
            self.cell_counts = self.cell_counts + self._count_cells(class_ids)
            owner_class_ids = teachers.compute_class_ids(predictions)
            owner_counts = owner_counts + torch.stack(list(map(self._count_cells, owner_class_ids)))
        self.owner_cell_counts = owner_counts.amax(0)

    def _count_cells(self, class_ids: Tensor) -> Tensor:
        return class_ids.bincount(minlength=VOID + 1)[: self._class_count].cpu()

    def _compute_label_moments(self, image_id: int, tokens: Tensor, probabilities: Tensor) -> Tensor:
        sharpened = normalise_sum(probabilities**2, 0).T.contiguous()
        return compute_label_moments(tokens, self._features.pool_cells_to_tokens(image_id, sharpened))

    def apply_denoiser(
        self, discriminant: LinearDiscriminant, correction: Correction
    ) -> tuple[Tensor, Agreement]:
        """Return the label moments of the denoised sample, and its agreement with the fused labels."""
        label_moments = torch.zeros_like(self.fused_label_moments)
        agreement = Agreement(self._class_count)
        for image_id, (log_probabilities, class_ids) in self._images.items():
            tokens = self._features.read_tokens(image_id)
            guide_logits = self._features.upsample_tokens_to_cells(image_id, discriminant(tokens))
            denoised = correction(log_probabilities.float(), guide_logits.T.contiguous())
            agreement.add(class_ids, compute_argmax_uint8(denoised, 0))
            label_moments += self._compute_label_moments(image_id, tokens, denoised)
        return label_moments, agreement
