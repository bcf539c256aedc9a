"""Drawing a review's questions from a finished run's pixels, with known probabilities."""

from collections import Counter
from collections.abc import Iterable
from math import prod

import numpy as np
import torch
from torch import Tensor

from ucda.common.data import codec
from ucda.common.data.array_ops import normalise_sum
from ucda.common.data.grid import STRIDE
from ucda.common.data.supervision import VOID
from ucda.common.errors import UserError
from ucda.server.method.fusion import complete_probabilities
from ucda.server.method.question_sampling import compute_cell_probabilities, compute_frame_probabilities
from ucda.server.report.stored_predictions import open_sources
from ucda.server.run.answers import Pixel, Question, compute_frames_digest, compute_text_digest
from ucda.server.run.stored_run import StoredRun, get_final_supervision
from ucda.server.run.summary_schema import Summary

_MAX_SOURCES = 3
_MAX_DRAW_ATTEMPTS = 100


class QuestionSampler:
    """It reads only stored predictions and runs no model, so that a question is ready at once."""

    def __init__(self, run: StoredRun, summary: Summary) -> None:
        target = run.target
        self._target = target
        self._supervision = get_final_supervision(run, summary)
        self._sources = open_sources(run, _MAX_SOURCES)
        self._frames_digest = compute_frames_digest(target)
        self._classes_digest = compute_text_digest(target.classes.classes)
        # The student has learnt from the masks, so their frames cannot score it.
        self.image_ids = run.list_unlabelled_ids()
        if not self.image_ids:
            raise UserError(f"{run.directory.path}: the student has learnt from a mask of every frame.")
        class_counts = torch.stack(list(map(self._count_classes, self.image_ids)))
        cell_counts = torch.tensor([prod(target.get_grid_size(image_id)) for image_id in self.image_ids])
        self.class_frequencies = normalise_sum(class_counts.sum(0).float(), 0)
        self._frame_probabilities = compute_frame_probabilities(class_counts, cell_counts).numpy()

    def _count_classes(self, image_id: int) -> Tensor:
        labels = codec.decode_pseudo_labels(self._supervision[image_id], self._target.get_grid_size(image_id))
        return labels.flatten().bincount(minlength=VOID + 1)[: len(self._target.classes)]

    def read_pseudo_labels(self, image_id: int) -> Tensor:
        """Return the pseudo-labels' class probabilities, (C, h, w)."""
        supervision = self._target.read_supervision(self._supervision, image_id)
        return supervision.compute_probabilities().T.unflatten(1, supervision.label.shape)

    def draw_questions(
        self, rng: np.random.Generator, count: int, asked_pixels: set[Pixel]
    ) -> list[Question]:
        """Return `count` questions in random order, and add their pixels to `asked_pixels`."""
        questions: list[Question] = []
        for _ in range(_MAX_DRAW_ATTEMPTS):
            frame_indices = rng.choice(
                len(self.image_ids), count - len(questions), p=self._frame_probabilities
            )
            for frame_index, frame_count in Counter(frame_indices.tolist()).items():
                for question in self._draw_in_frame(rng, frame_index, frame_count):
                    if question.pixel not in asked_pixels:
                        asked_pixels.add(question.pixel)
                        questions.append(question)
            if len(questions) == count:
                return [questions[index] for index in rng.permutation(count)]
        raise UserError("The run's frames have too few pixels for so many questions. Lower --question-count.")

    def _draw_in_frame(self, rng: np.random.Generator, frame_index: int, count: int) -> Iterable[Question]:
        image_id = self.image_ids[frame_index]
        record = self._target.records[image_id]
        is_ignored = self._target.compute_ignored_cells(image_id)
        if is_ignored.all():
            return
        source_probabilities = None
        if self._sources:
            probabilities = complete_probabilities(self._sources.read_predictions(image_id)).mean(0)
            source_probabilities = probabilities.T.unflatten(1, is_ignored.shape)
        cell_probabilities = compute_cell_probabilities(
            self.read_pseudo_labels(image_id), source_probabilities, self.class_frequencies, is_ignored
        ).numpy()
        for cell_index in rng.choice(cell_probabilities.size, count, p=cell_probabilities.ravel()):
            cell = np.unravel_index(cell_index, cell_probabilities.shape)
            corner = STRIDE * np.array(cell)
            cell_size = np.minimum(STRIDE, record.size - corner)
            y, x = (corner + rng.integers(cell_size)).tolist()
            yield Question(
                image=record.name,
                x=x,
                y=y,
                probability=self._frame_probabilities[frame_index]
                * cell_probabilities[cell]
                / cell_size.prod(),
                frames_digest=self._frames_digest,
                classes_digest=self._classes_digest,
            )
