"""The results that stages return. Their field names are keys in ledger.json and summary.json."""

from pydantic import BaseModel, ConfigDict, Field


class StageResult(BaseModel):
    """The stored form of every result, which keeps a subclass's fields as extra fields."""

    model_config = ConfigDict(extra="allow", frozen=True)

    seconds: float = 0


class DescriptionResult(StageResult):
    refining: list[str]
    """The names of the owners that refine their models."""


class ScaleSelectionResult(StageResult):
    fit: dict[str, dict[str, float]]
    """Owner → input scale → the mean R² of the linear probe."""


class StabilityResult(StageResult):
    stability: dict[str, float]
    """Owner → the weighted IoU between its predictions for two views of the sample, 0-1."""


class SourceScores(StageResult):
    weight: dict[str, float] = Field(default_factory=dict)
    """Owner → its weight in the fusion. It has only the owners that take part in the round."""
    fit: dict[str, float] = Field(default_factory=dict)
    """Owner → the mean R² of the linear probe. Empty without a guide, and after round 0."""
    fit_by_group: dict[str, list[float]] = Field(default_factory=dict)
    """Owner → that R² for each of its class groups."""
    collapse: str | None = None
    """Why the round is discarded, if it is."""


class FusionResult(StageResult):
    share: dict[str, float]
    """Owner → the fraction of the pseudo-labels that came from it."""
    share_by_class: dict[str, dict[str, float | None]]
    """Owner → class → that fraction within the class."""
    pixels: dict[str, float]
    """Class → its frequency among the pseudo-labels."""
    agreement: dict[str, float | None]
    """Class → the mean IoU between an owner's prediction and the pseudo-labels, 0-1."""
    disputed: list[tuple[int, float]]
    """The ids of the images on which the owners disagree most, each with the fraction of such cells."""
    confident: float
    """The fraction of the pseudo-labelled cells that are confident."""
    collapse: str | None
    """Why the round is discarded, if it is."""

    @property
    def class_frequencies(self) -> list[float]:
        return list(self.pixels.values())


class RefinementResult(StageResult):
    last_loss: dict[str, float]
    """Owner → its mean loss over the last request."""


class TrainingResult(StageResult):
    last_loss: float
    agreement: float | None = None
    """After distillation, the student's mIoU against its pseudo-labels, 0-1."""
    kept_optimiser: bool | None = None
    """After fine-tuning, whether it started from the parent's optimiser state."""


class Comparison(BaseModel):
    """The student against a reference mask on the sample. Each list is indexed by class id."""

    weighted_iou: float
    cells: list[int]
    """The number of the reference's cells."""
    recall: list[float]
    """The fraction of those to which the student gives the same class."""


class StudentAssessment(StageResult):
    pseudo_labels: Comparison
    owners: dict[str, Comparison]
    """Each owner before refinement."""


class ValidationScore(StageResult):
    miou: float
    """0-100."""
    iou: dict[str, float | None]
    """Class → its IoU, 0-100; None for a class that is in no mask."""
    confusion: list[list[int]] | None = None
    """For a student, pixel counts by true class and predicted class."""


class TeacherScores(StageResult):
    owners: dict[str, ValidationScore]
    fusion: ValidationScore
    fusion_without: dict[str, ValidationScore] = Field(default_factory=dict)
    """Owner → the fusion of all the others. Only round 0 has it."""
