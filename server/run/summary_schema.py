"""The contents of summary.json. Each field is named as its JSON key."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ucda.common.atomic_io import write_json
from ucda.common.errors import UserError
from ucda.server.method.intervals import Difference, Estimate
from ucda.server.run.results import StageResult, ValidationScore
from ucda.server.run.state import Traffic


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True)


class OwnerSummary(_Section):
    bytes_up: int
    """Protocol bytes from the owner."""
    bytes_down: int
    """Protocol bytes to the owner."""
    share: float
    """The fraction of the student's pseudo-labels that came from this owner, 0-1."""
    share_by_class: dict[str, float | None]
    scale: float
    """The input scale that was selected for its model."""
    fit: float | None
    """How well the guide's features explain its predictions (R²). None without a guide."""
    fit_by_class: dict[str, float] = Field(default_factory=dict)
    """That R² for each class that it predicts."""
    stability: float | None = None
    """The weighted IoU between its predictions for two views of a frame, 0-1. None if it was not measured."""
    licence: str | None = None
    """The licence that the owner declares for its model."""
    excluded: str | None
    """Why the owner was excluded, if it was."""
    images_deleted: bool
    """Whether the owner confirmed that it deleted the images."""
    traffic: dict[str, Traffic]
    """Request type → bytes."""


class Health(_Section):
    """The signs of success that need no ground truth."""

    agreement: dict[str, float | None]
    """Class → the mean IoU between an owner's prediction and the first pseudo-labels, 0-1."""
    pixels: dict[str, float]
    """Class → its frequency among the student's pseudo-labels."""
    round: int
    """The round whose pseudo-labels the student trained on."""
    collapse: str | None
    """Why the next round was discarded, if one was."""
    student_agreement: float | None
    """The student's mIoU against its pseudo-labels, 0-1."""


class ValidationSummary(_Section):
    before: dict[str, ValidationScore]
    """Each owner before refinement; in a derived run, the parent's model."""
    after: dict[str, ValidationScore]
    """Each owner that refined, after refinement."""
    fusion_before: ValidationScore | None = None
    fusion_after: ValidationScore | None = None
    fusion_without: dict[str, ValidationScore] = Field(default_factory=dict)
    """Owner → the fusion of all the others, before refinement."""
    student: ValidationScore | None = None
    sources: dict[str, ValidationScore] = Field(default_factory=dict)
    """In a derived run that keeps the first run's validation set, each owner before refinement."""


QualityStatus = Literal["pass", "warn", "fail", "unknown"]


class QualityCheck(_Section):
    """Whether the student beats its best source."""

    status: QualityStatus
    reasons: list[str]
    """The most severe comes first."""
    regressed_classes: list[str]


class ReviewSummary(_Section):
    """The estimates from a review's answers, on the run's own frames."""

    answer_count: int
    """The number of answers that the student has not learnt from."""
    skipped_count: int
    error_rate: float
    """The estimated fraction of wrong answers, 0-1."""
    student: Estimate
    sources: list[Estimate]
    """Each source before refinement, at the scale that the run selected for it."""
    advantage: Difference | None
    """The student's mIoU minus the best source's."""
    fusion_miou: float | None
    """The mIoU of the sources' fusion, before cleaning."""
    owner_gains: dict[str, Difference]
    """Owner → that mIoU minus the mIoU of the fusion without it."""
    answers_file: str | None = None

    @property
    def estimates(self) -> list[Estimate]:
        return [self.student, *self.sources]

    def describe_advantage(self) -> str | None:
        if not (self.advantage and self.advantage.interval):
            return None
        low, high = self.advantage.interval
        best_name = max(self.sources, key=lambda source: source.miou).model
        relation = "beats" if low > 0 else "is worse than" if high < 0 else "cannot yet be told apart from"
        return (
            f"The student {relation} the best source, {best_name}: the difference is "
            f"{self.advantage.value:+.1f} mIoU, with a 95% interval of {low:+.1f} to {high:+.1f}."
        )


class MaskScores(_Section):
    """A derived run's scores on its labelled images. Only `before` is from a model that has not seen them."""

    before: ValidationScore
    after: ValidationScore


class Summary(_Section):
    quality_check: QualityCheck = QualityCheck(
        status="unknown", reasons=["This run was finished without a quality check."], regressed_classes=[]
    )
    seconds: float
    """The working time, summed over resumes."""
    images: int
    """The number of images that were sent."""
    held_back: int
    """The number of near-duplicates."""
    spare: int
    """The number of images beyond `max_images`."""
    untaught_classes: list[str]
    """The classes that the student never predicts."""
    health: Health
    owners: dict[str, OwnerSummary]
    validation: ValidationSummary | None
    stages: dict[str, StageResult]
    parent: str | None = None
    """In a derived run, the parent's id."""
    continues: str | None = None
    """In a run on new frames, the id of the run that it continues."""
    labelled: list[str] = Field(default_factory=list)
    """After --from, the names of the images that have a mask."""
    labelled_scores: MaskScores | None = None
    learnt_answers: int = 0
    """After --from, the number of a review's answers that the student has learnt from."""
    review: ReviewSummary | None = None
    """The result of the last `ucda review`."""
    quality_check_before_review: QualityCheck | None = None

    @property
    def validation_sources(self) -> dict[str, ValidationScore]:
        """Each source's score on the validation set, before refinement."""
        if not self.validation:
            return {}
        return self.validation.sources if self.parent else self.validation.before

    @classmethod
    def load(
        cls, path: Path, remedy: str = "The `ucda adapt` command that started this run rebuilds it."
    ) -> "Summary":
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError:
            raise UserError(f"{path}: damaged. {remedy}") from None

    def save(self, path: Path) -> None:
        """A key that does not apply to this run is omitted."""
        write_json(path, self.model_dump(exclude_unset=True))
