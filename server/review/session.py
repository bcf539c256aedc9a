"""The state of an interactive review: the open question, the next ones, and the current estimates."""

import secrets
import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from ucda.server.review.answer_log import AnswerLog
from ucda.server.review.questions import QuestionSampler
from ucda.server.review.scoring import AnswerScorer
from ucda.server.run.answers import Question
from ucda.server.run.summary_schema import ReviewSummary

_PREFETCH_COUNT = 8
# After the last answer, the review ends unless it is undone within this time.
_UNDO_TIMEOUT_SECONDS = 30


class StaleQuestionError(Exception):
    """A request refers to a question that is no longer open, as one from a second tab does."""


class ReviewSession:
    """Its methods may be called from any thread. Drawing and scoring each have a thread of their own."""

    def __init__(
        self,
        log: AnswerLog,
        sampler: QuestionSampler,
        scorer: AnswerScorer,
        question_count: int,
        rng: np.random.Generator,
    ) -> None:
        self.estimates: ReviewSummary | None = None
        self.finish_requested = threading.Event()
        self._log = log
        self._sampler = sampler
        self._scorer = scorer
        self._question_count = question_count
        self._rng = rng
        self._asked_pixels = log.list_asked_pixels()
        self._lock = threading.RLock()
        self._drawing = ThreadPoolExecutor(1)
        self._scoring = ThreadPoolExecutor(1)
        self._scoring_job: Future[None] | None = None
        self._undone_questions: list[Question] = []
        self._drawn_questions = deque(
            self._drawing.submit(self._draw_question) for _ in range(_PREFETCH_COUNT)
        )
        self._open_next_question()

    def _draw_question(self) -> Question:
        return self._sampler.draw_questions(self._rng, 1, self._asked_pixels)[0]

    def _open_next_question(self) -> None:
        self._question_id = secrets.token_hex(8)
        self._change_time = time.monotonic()
        self._question: Question | None = None
        if self._log.count_answers() < self._question_count:
            if self._undone_questions:
                self._question = self._undone_questions.pop()
            else:
                self._drawn_questions.append(self._drawing.submit(self._draw_question))
                self._question = self._drawn_questions.popleft().result()
        if self._scoring_job:
            self._scoring_job.cancel()
        self._scoring_job = self._scoring.submit(self._update_estimates)

    def _update_estimates(self) -> None:
        self.estimates = self._scorer.estimate_scores(self._log.list_scoring_answers())

    def get_state(self) -> dict[str, Any]:
        """Return what the page shows. It holds no prediction, which would bias the answer."""
        with self._lock:
            return {
                "id": self._question_id,
                "question": self._question and self._question.model_dump(include={"image", "x", "y"}),
                "answer_count": self._log.count_answers(),
                "question_count": self._question_count,
            }

    def record_answer(self, question_id: str, class_name: str | None, is_skipped: bool) -> None:
        with self._lock:
            if question_id != self._question_id or not self._question:
                raise StaleQuestionError
            self._log.append_answers([self._question.build_answer(class_name, is_skipped)])
            self._open_next_question()

    def undo_answer(self, question_id: str) -> None:
        with self._lock:
            if question_id != self._question_id:
                raise StaleQuestionError
            if answer := self._log.remove_last_answer():
                self._undone_questions += filter(None, [self._question, answer])
                self._open_next_question()

    def wait_until_finished(self) -> None:
        """Raises a scoring error at once, and not after the remaining questions."""
        while not self.finish_requested.wait(1):
            with self._lock:
                if self._scoring_job and self._scoring_job.done():
                    self._scoring_job.result()
                if not self._question and time.monotonic() - self._change_time > _UNDO_TIMEOUT_SECONDS:
                    return

    def close(self) -> None:
        with self._lock:
            self._question = None
            self._question_id = secrets.token_hex(8)
        for executor in (self._drawing, self._scoring):
            executor.shutdown(cancel_futures=True)
