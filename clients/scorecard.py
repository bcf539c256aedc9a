"""What a run gave its owner. It is stored beside the refined copy, and is never sent."""

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from ucda.clients.state import OwnerRunState
from ucda.common.atomic_io import write_bytes

_SCORECARD_FILE = "scorecard.json"
_SAMPLE_INTERVAL = 8


class PrivateScores(BaseModel):
    """The scores on the owner's own labelled data, 0-100."""

    data_digest: str
    miou_before: float
    miou_after: float
    iou_before: dict[str, float | None]
    iou_after: dict[str, float | None]


class Scorecard(BaseModel):
    share: float | None = None
    """The owner's share of the pseudo-labels, 0-1, as the coordinator states it."""
    changed_fractions: dict[int, float] = Field(default_factory=dict)
    """Maps each sampled image to the fraction of its cells whose class the refinement changed."""
    private_scores: PrivateScores | None = None

    @property
    def changed_fraction(self) -> float | None:
        fractions = list(self.changed_fractions.values())
        return sum(fractions) / len(fractions) if fractions else None

    @classmethod
    def load(cls, run: OwnerRunState) -> "Scorecard":
        try:
            return cls.model_validate_json((run.directory / _SCORECARD_FILE).read_bytes())
        except (FileNotFoundError, ValidationError):  # a damaged scorecard must not stop a run
            return cls()

    def save(self, run: OwnerRunState) -> None:
        write_bytes(run.directory / _SCORECARD_FILE, self.model_dump_json().encode())


def track_changed_classes(run: OwnerRunState, image_id: int, revision: int, class_ids: np.ndarray) -> None:
    """For a sample of the images, keep the original model's `class_ids`, and compare each revision's."""
    if image_id % _SAMPLE_INTERVAL:
        return
    path = run.get_original_classes_path(image_id)
    if not revision:
        write_bytes(path, class_ids.tobytes())
    elif path.exists():
        scorecard = Scorecard.load(run)
        original_ids = np.frombuffer(path.read_bytes(), np.uint8)
        scorecard.changed_fractions[image_id] = float((original_ids != class_ids.ravel()).mean())
        scorecard.save(run)
