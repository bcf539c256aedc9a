"""provenance.json: where a model came from. It travels with the model, so it holds no path or file name."""

from pathlib import Path

import timm
from pydantic import BaseModel, Field, ValidationError

from ucda.common.atomic_io import write_json
from ucda.common.data.classes import ClassSet
from ucda.common.errors import UserError
from ucda.common.models.deeplabv2 import DEEPLAB_BACKBONES
from ucda.common.models.segmenter import Preprocessing, Segmenter
from ucda.common.models.student import Architecture
from ucda.common.version import VERSION

PROVENANCE_FILE = "provenance.json"


class BackboneRecord(BaseModel):
    name: str
    weights: str | None = None
    """The hub repository of its initial weights, "a local file", "random", or None if that is unknown."""
    licence: str | None = None
    """The licence that timm lists for those weights."""


class OwnerContribution(BaseModel):
    name: str
    fingerprint: str
    """That of its key in a federation, and the digest of its model in a local run."""
    share: float
    """The fraction of the pseudo-labels that came from it, 0-1."""
    licence: str | None = None
    """The licence that it declares for its model."""
    is_excluded: bool = False


class ScoreRecord(BaseModel):
    data: str
    """What the masks are, such as "validation set"."""
    data_digest: str | None
    image_count: int
    is_held_out: bool
    """False if the model was trained on these masks."""
    miou: float
    iou: dict[str, float | None]


class Provenance(BaseModel):
    ucda_version: str = VERSION
    classes: ClassSet
    preprocessing: Preprocessing
    backbones: list[BackboneRecord]
    run_id: str | None = None
    parent_run_ids: list[str] = Field(default_factory=list)
    """The runs that this one derives from, the nearest first."""
    image_count: int | None = None
    """The number of unlabelled images that the owners predicted."""
    labelled_count: int = 0
    owners: list[OwnerContribution] = Field(default_factory=list)
    scores: list[ScoreRecord] = Field(default_factory=list)
    quality_check: str | None = None

    @classmethod
    def describe_model(cls, model: Segmenter, backbones: list[BackboneRecord]) -> "Provenance":
        return cls(classes=model.classes, preprocessing=model.preprocessing, backbones=backbones)

    @classmethod
    def load(cls, model_directory: Path) -> "Provenance | None":
        """Return None for a model that was saved without a record."""
        path = model_directory / PROVENANCE_FILE
        try:
            return cls.model_validate_json(path.read_bytes()) if path.exists() else None
        except ValidationError:
            raise UserError(f"{path}: damaged. Restore it from a backup, or delete it.") from None

    def save(self, model_directory: Path) -> None:
        write_json(model_directory / PROVENANCE_FILE, self.model_dump(mode="json"))


def describe_backbones(
    architecture: Architecture, context_weights: str | None = None
) -> list[BackboneRecord]:
    """`architecture` is the one that the model was created with, which names its initial weights."""
    records = []
    for name, weights_path in (
        (architecture.backbone, architecture.weights),
        (architecture.context, context_weights),
    ):
        if not name:
            continue
        config = timm.get_pretrained_cfg(DEEPLAB_BACKBONES.get(name, name))
        if weights_path or not architecture.pretrained:
            records.append(BackboneRecord(name=name, weights="a local file" if weights_path else "random"))
        elif config:
            records.append(BackboneRecord(name=name, weights=config.hf_hub_id, licence=config.license))
        else:
            records.append(BackboneRecord(name=name))
    return records
