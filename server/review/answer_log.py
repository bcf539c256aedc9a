"""The answers file of a review in progress."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ucda.common.atomic_io import write_bytes
from ucda.common.errors import UserError
from ucda.common.locks import acquire_exclusive_lock
from ucda.common.progress import logger
from ucda.server.run.answers import MAX_ANSWERS, Answer, Pixel, read_answers_if_present
from ucda.server.run.stored_run import StoredRun


class AnswerLog:
    """Every change replaces the file atomically before it takes effect, so a crash loses no answer."""

    def __init__(self, path: Path, run: StoredRun) -> None:
        self.path = path
        self._answers = read_answers_if_present(path, run.target)
        self._lines = [answer.encode_line() for answer in self._answers]
        inputs = run.directory.inputs
        self._learnt_pixels = {
            answer.pixel for answer in read_answers_if_present(inputs.answers_file, run.target)
        }
        self._labelled_names = {run.target.records[image_id].name for image_id in inputs.masks.list_ids()}
        if learnt_count := len(self._answers) - len(self.list_scoring_answers()):
            logger.info(
                f"The student has learnt from {learnt_count} answers in {path}, so they do not score it."
            )

    def list_asked_pixels(self) -> set[Pixel]:
        return self._learnt_pixels | {answer.pixel for answer in self._answers}

    def _can_score(self, answer: Answer) -> bool:
        return answer.pixel not in self._learnt_pixels and answer.image not in self._labelled_names

    def list_scoring_answers(self) -> list[Answer]:
        """Return the answers that the student has not learnt from, directly or through a mask."""
        return list(filter(self._can_score, self._answers))

    def count_answers(self) -> int:
        return sum(not answer.is_skipped for answer in self.list_scoring_answers())

    def append_answers(self, answers: Sequence[Answer]) -> None:
        if len(self._answers) + len(answers) > MAX_ANSWERS:
            raise UserError(f"{self.path}: cannot hold more than {MAX_ANSWERS:,} answers.")
        self._save([*self._answers, *answers], [*self._lines, *(answer.encode_line() for answer in answers)])

    def remove_last_answer(self) -> Answer | None:
        if not (self._answers and self._can_score(answer := self._answers[-1])):
            return None
        self._save(self._answers[:-1], self._lines[:-1])
        return answer

    def _save(self, answers: list[Answer], lines: list[bytes]) -> None:
        write_bytes(self.path, b"".join(lines))
        self._answers = answers
        self._lines = lines


@contextmanager
def open_answer_log(path: Path, run: StoredRun) -> Iterator[AnswerLog]:
    path = path.resolve()
    lock_path = path.with_name(f".{path.name}.lock")
    with acquire_exclusive_lock(lock_path, f"{path}: another review is writing to it. Give another file."):
        yield AnswerLog(path, run)
