"""Scoring a run's student, its sources and their fusion on a review's answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ucda.common.data.array_ops import sample_planes
from ucda.common.data.grid import STRIDE
from ucda.common.models.device import Device
from ucda.common.models.segmenter import Segmenter
from ucda.common.models.serialisation import load_model
from ucda.server.method.answer_statistics import bootstrap_iou, estimate_error_probabilities
from ucda.server.method.intervals import summarise_difference, summarise_replicates
from ucda.server.method.question_sampling import average_neighbourhood
from ucda.server.report.stored_predictions import open_cached_features, open_sources
from ucda.server.review.questions import QuestionSampler
from ucda.server.run.answers import Answer, Pixel, Question, group_by_image
from ucda.server.run.stored_run import StoredRun
from ucda.server.run.summary_schema import ReviewSummary
from ucda.server.stages.feature_reader import FeatureReader

_NEIGHBOURHOOD_CELLS = 9


@dataclass(frozen=True)
class _PixelPredictions:
    class_ids: Tensor
    """Of the student, each source, their fusion, and the fusion without each source."""
    beliefs: Tensor
    """Class distributions (J, C) that make an answer plausible."""


class AnswerScorer:
    """It keeps the predictions for each pixel, so a frame is predicted only for new answers."""

    def __init__(self, run: StoredRun, sampler: QuestionSampler, device: Device) -> None:
        self._run = run
        self._sampler = sampler
        self._device = device
        self._sources = open_sources(run)
        self._predictions: dict[Pixel, _PixelPredictions] = {}

    @cached_property
    def _student(self) -> tuple[Segmenter, FeatureReader | None]:
        model = load_model(self._run.directory.model).move_to(self._device)
        return model, open_cached_features(self._run, model)

    def predict_pixels(self, questions: Sequence[Question]) -> None:
        new_questions = [question for question in questions if question.pixel not in self._predictions]
        for image_id, (indices, points) in group_by_image(new_questions, self._run.target).items():
            for index, predictions in zip(indices, self._predict_frame(image_id, points), strict=True):
                self._predictions[new_questions[index].pixel] = predictions

    @torch.no_grad()
    def _predict_frame(self, image_id: int, points: Tensor) -> list[_PixelPredictions]:
        model, features = self._student
        levels = features.read_batch(image_id) if features else []
        with self._device.make_current():
            logits = model(self._run.target.read_pixels(image_id)[None], levels)[0]
            probabilities = logits[:, points[:, 0], points[:, 1]].T.softmax(1).cpu()
        class_ids = [probabilities.argmax(1)]
        if sources := self._sources:
            grid_size = self._run.target.get_grid_size(image_id)
            predictions = [
                prediction.sample_pixels(grid_size, points)
                for prediction in sources.read_predictions(image_id)
            ]
            fusions = [
                sources.fuse_predictions(predictions),
                *sources.fuse_without_each(predictions).values(),
            ]
            class_ids += sources.compute_class_ids(predictions)
            class_ids += [fusion.build_supervision(0).label for fusion in fusions]
        neighbourhood = average_neighbourhood(
            self._sampler.read_pseudo_labels(image_id), _NEIGHBOURHOOD_CELLS
        )
        beliefs = [
            probabilities,
            sample_planes(neighbourhood, points, STRIDE),
            self._sampler.class_frequencies.expand_as(probabilities),
        ]
        return list(map(_PixelPredictions, torch.stack(class_ids, 1), torch.stack(beliefs, 1)))

    def estimate_scores(self, answers: Sequence[Answer]) -> ReviewSummary | None:
        """Return None while the answers establish no class."""
        class_names = self._run.manifest.classes.classes
        scored = [answer for answer in answers if answer.class_name]
        if not scored:
            return None
        self.predict_pixels(scored)
        predictions = [self._predictions[answer.pixel] for answer in scored]
        answer_ids = torch.tensor([class_names.index(answer.class_name) for answer in scored])
        predicted_ids = torch.stack([prediction.class_ids for prediction in predictions])
        beliefs = torch.stack([prediction.beliefs for prediction in predictions])
        error_probabilities = estimate_error_probabilities(answer_ids, predicted_ids[:, 0], beliefs)
        weights = 1 / torch.tensor([answer.probability for answer in scored], dtype=torch.float64)
        iou = bootstrap_iou(answer_ids, predicted_ids, weights, error_probabilities, len(class_names))
        if iou[0].isnan().all():
            return None

        source_names = list(self._sources.records) if self._sources else []
        miou = iou.nanmean(2)
        source_miou = miou[:, 1 : 1 + len(source_names)]
        fusion_miou = miou[:, 1 + len(source_names) :]
        return ReviewSummary(
            answer_count=sum(not answer.is_skipped for answer in answers),
            skipped_count=sum(answer.is_skipped for answer in answers),
            error_rate=round(float(error_probabilities.mean()), 4),
            student=summarise_replicates("student", iou[:, 0], class_names),
            sources=[
                summarise_replicates(name, iou[:, index], class_names)
                for index, name in enumerate(source_names, 1)
            ],
            advantage=summarise_difference(miou[:, 0] - source_miou.amax(1)) if source_names else None,
            fusion_miou=round(float(fusion_miou[0, 0]), 2) if source_names else None,
            owner_gains={
                name: summarise_difference(fusion_miou[:, 0] - miou_without)
                for name, miou_without in zip(source_names, fusion_miou[:, 1:].T, strict=False)
            },
        )
