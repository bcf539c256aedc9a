"""A review's answers file: JSON lines, each of which is complete in itself, so that files can be joined."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import Tensor

from ucda.common.atomic_io import write_bytes
from ucda.common.config import read_text
from ucda.common.errors import UserError
from ucda.common.progress import logger
from ucda.server.run.image_set import ImageSet

SUFFIX = ".jsonl"
MAX_ANSWERS = 50_000
_MAX_FILE_BYTES = 2**26
_LINE_START = '{"image"'

Pixel = tuple[str, int, int]
"""An image's name, a row and a column."""


class Question(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, validate_by_name=True)

    image: str
    x: int = Field(ge=0)
    """The column, at the run's working size."""
    y: int = Field(ge=0)
    probability: float = Field(ge=1e-20, le=1)
    """The probability with which this pixel was drawn from all pixels of the run."""
    frames_digest: str
    classes_digest: str

    @property
    def pixel(self) -> Pixel:
        return self.image, self.y, self.x

    def build_answer(self, class_name: str | None, is_skipped: bool = False) -> "Answer":
        fields = self.model_dump(include=set(Question.model_fields))
        return Answer(**fields, class_name=class_name, is_skipped=is_skipped)


class Answer(Question):
    class_name: str | None = Field(alias="class")
    """None if the pixel has none of the classes, or the question was skipped."""
    is_skipped: bool = Field(False, alias="skipped")

    def encode_line(self) -> bytes:
        return f"{json.dumps(self.model_dump(by_alias=True))}\n".encode()


def compute_text_digest(items: Iterable[object]) -> str:
    return hashlib.sha256(json.dumps(sorted(map(json.dumps, items))).encode()).hexdigest()[:16]


def compute_frames_digest(target: ImageSet) -> str:
    """Identify the pixels that questions are drawn from. A derived run has its parent's."""
    records = (target.records[image_id] for image_id in target.ids)
    return compute_text_digest((record.name, record.digest, record.size) for record in records)


def is_answers_path(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX


def write_answers(path: Path, answers: Iterable[Answer]) -> None:
    write_bytes(path, b"".join(answer.encode_line() for answer in answers))


def read_answers(path: Path, target: ImageSet) -> list[Answer]:
    """Return the answers in `path`, without repeated lines. Raises UserError unless they fit `target`."""
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise UserError(f"{path}: is larger than {_MAX_FILE_BYTES // 2**20} MiB, so it is no answers file.")
    lines = read_text(path).rstrip().split("\n")
    if _is_truncated(lines[-1]):
        logger.warning(f"{path}: line {len(lines)} is incomplete, and is skipped.")
        lines.pop()
    frames_digest = compute_frames_digest(target)
    classes_digest = compute_text_digest(target.classes.classes)
    sizes = {name: target.records[image_id].size for name, image_id in target.ids_by_name.items()}
    answers: dict[Pixel, Answer] = {}
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        location = f"{path}: line {line_number}"
        answer = _parse_line(line, location)
        if answer.frames_digest != frames_digest:
            raise UserError(
                f"{location} is from the review of a run on other frames than {target.directory.path}."
            )
        if answer.classes_digest != classes_digest:
            raise UserError(
                f"{location} is from a review with other classes than {target.directory.path} has."
            )
        if answer.class_name not in (*target.classes.classes, None):
            raise UserError(f"{location} names '{answer.class_name}', which is not one of the run's classes.")
        height, width = sizes.get(answer.image, (0, 0))
        if answer.y >= height or answer.x >= width:
            raise UserError(f"{location} is about a pixel outside the run's frames.")
        if answers.setdefault(answer.pixel, answer).class_name != answer.class_name:
            raise UserError(
                f"{location} contradicts an earlier line about the same pixel. Delete one of them."
            )
    if len(answers) > MAX_ANSWERS:
        raise UserError(f"{path}: has {len(answers):,} answers, expected at most {MAX_ANSWERS:,}.")
    return list(answers.values())


def _is_truncated(line: str) -> bool:
    text = line.strip()
    return (
        bool(text) and _LINE_START.startswith(text[: len(_LINE_START)]) and not _starts_with_json_value(text)
    )


def _starts_with_json_value(text: str) -> bool:
    try:
        json.JSONDecoder().raw_decode(text)
    except ValueError:
        return False
    return True


def _parse_line(line: str, location: str) -> Answer:
    try:
        return Answer.model_validate_json(line.lstrip("\ufeff"))
    except ValidationError as error:
        details = error.errors()[0]
        cause = ": ".join([*map(str, details["loc"]), details["msg"]])
        raise UserError(f"{location} is not an answer from `ucda review` ({cause}).") from None


def read_answers_if_present(path: Path, target: ImageSet) -> list[Answer]:
    """A new review has no file yet, and neither has a run whose student has learnt from no answer."""
    return read_answers(path, target) if path.exists() else []


def group_by_image(answers: Sequence[Question], target: ImageSet) -> dict[int, tuple[list[int], Tensor]]:
    """Return image id → the indices of its `answers`, and their rows and columns (n, 2)."""
    indices_by_id = defaultdict(list)
    for index, answer in enumerate(answers):
        indices_by_id[target.ids_by_name[answer.image]].append(index)
    return {
        image_id: (indices, torch.tensor([answers[index].pixel[1:] for index in indices]))
        for image_id, indices in indices_by_id.items()
    }
