"""run.json: the inputs that a run started with."""

import os
from pathlib import Path
from typing import Any

from pydantic import Field

from ucda.common.atomic_io import read_versioned_json, write_json
from ucda.common.config import Config
from ucda.common.data.classes import ClassSet
from ucda.common.data.grid import Size
from ucda.common.data.masks import UPRIGHT
from ucda.common.models.device import DeviceClass
from ucda.common.models.student import Architecture
from ucda.server.run.directory import FORMAT, RunDirectory
from ucda.server.run.settings import OwnerSettings, Settings
from ucda.server.run.state import OwnerRecord

# A trial scale must keep the frames' sides within these bounds.
_MIN_SCALED_SIDE = 96
_MAX_SCALED_SIDE = 1536


def format_path(path: Path) -> str:
    """Return `path` as text that JSON can hold, even if the file name is not UTF-8."""
    return os.fsencode(path.as_posix()).decode(errors="backslashreplace")


class ImageRecord(Config):
    name: str
    """The path relative to the image directory. The record's index in the manifest is the image id."""
    digest: str
    size: Size
    """The working size."""
    original: Size | None = None
    """The size of the upright file, if that differs from the working size."""
    video: str | None = None
    """The video that this image is a frame of."""
    orientation: int = Field(UPRIGHT, ge=1, le=8, exclude_if=lambda orientation: orientation == UPRIGHT)
    """The file's EXIF orientation."""
    ignore_mask: str | None = Field(None, exclude_if=lambda name: name is None)
    """The name of this image's mask, if the run has a directory of ignore masks."""
    run: str | None = Field(None, exclude_if=lambda run_id: run_id is None)
    """The id of the earlier run that brought this image, if this run only inherits it."""


class Predecessor(Config):
    """The finished run that a run on new frames continues."""

    id: str
    image_count: int
    """The number of images that were sent in it and in its own predecessors."""
    replay_count: int
    """The number of their images that the student trains on again."""
    known_digests: list[str]
    """The digests of all their files."""
    scales: dict[str, float]
    """Owner → its input scale, if neither the owner nor the frame size has changed."""


class FirstRound(Config):
    """The owners whose predictions before refinement a run stores."""

    owners: dict[str, OwnerRecord]
    weights: dict[str, float]
    """Owner → its weight in the fusion."""


class Parent(Config):
    """The finished run that a derived run starts from, and what the derived run adds."""

    id: str
    architecture: Architecture
    """The architecture of the parent's model."""
    learns: bool
    """Whether the parent's model is fine-tuned on new masks or source data."""
    learns_answers: bool = False
    """Whether it then learns from new answers of a review."""
    distils: bool
    """Whether a new student is distilled from that model."""
    masks: dict[str, str]
    """Image name → the digest of its mask."""
    source: str | None
    """The digest of the labelled source dataset."""
    classes_labelled: list[int] = Field(default_factory=list)
    """The ids of the classes that occur in the new labels."""
    keeps_validation: bool = False
    """Whether the validation set is the parent's, so that the sources' scores on it still apply."""
    answers: str | None = None
    """The digest of all the answers that the model has learnt from."""
    first_round: FirstRound | None = None
    """The first run's, if this run has a copy of those predictions."""


class WeightsRecord(Config):
    """The file that `student.weights` or `guide.weights` named when the run started."""

    digest: str
    relative_path: str
    """Relative to the run directory, so that the file is found after the whole project has moved."""


class Manifest(Config):
    format: int = FORMAT
    id: str
    device: DeviceClass
    """The hardware class that the default settings were resolved for."""
    image_directory: str = Field(alias="image_folder")
    classes: ClassSet
    owners: dict[str, str]
    """Name → the fingerprint of the owner's key; in local simulation, the digest of its model."""
    federation: str | None = None
    """The fingerprint of the coordinator's key. None in local simulation."""
    purpose: str = ""
    anonymiser: str | None = None
    """The name of what blurs the frames for the owners. None if they get them sharp."""
    parent: Parent | None = None
    predecessor: Predecessor | None = None
    settings: Settings
    overrides: dict[str, Any] | None = None
    """The settings that the user gave, for this run or its ancestors. ucda 0.1.0 did not record them."""
    weights: dict[str, WeightsRecord] = Field(default_factory=dict)
    """Keyed by settings table: "student" or "guide"."""
    images: list[ImageRecord]
    """In order: the sent, the replayed, the spare, the near-duplicates, and other earlier labelled ones."""
    held_back: int = 0
    """The number of images that are not sent. They can be labelled."""
    spare: int = 0
    """The number of images beyond `max_images`."""
    ignore_mask: str | None = None
    """The digest of the ignore mask, or of the directory of them."""
    validation: list[ImageRecord] = Field(default_factory=list)
    validation_digest: str | None = None

    @classmethod
    def load(cls, directory: RunDirectory) -> "Manifest":
        return cls.parse(read_versioned_json(directory.manifest_file, FORMAT), directory.manifest_file)

    def save(self, directory: RunDirectory) -> None:
        write_json(directory.manifest_file, self.model_dump(mode="json", by_alias=True))

    @property
    def teacher_manifest(self) -> "Manifest":
        """This manifest, with the settings of the preliminary student in place of the final one's."""
        settings = self.settings.model_copy(update=dict(self.settings.teacher or {}))
        return self.model_copy(update={"settings": settings})

    @property
    def sent_image_total(self) -> int:
        """The number of images that were sent, in this run and in those that it continues."""
        return len(self.sent_ids) + (self.predecessor.image_count if self.predecessor else 0)

    @property
    def sent_ids(self) -> range:
        return range(len(self.images) - self.held_back)

    @property
    def sent_sizes(self) -> list[Size]:
        return [self.images[image_id].size for image_id in self.sent_ids]

    @property
    def supervised_ids(self) -> range:
        """The ids of the images that have the federation's pseudo-labels, from this run or an earlier one."""
        return range(len(self.sent_ids) + (self.predecessor.replay_count if self.predecessor else 0))

    @property
    def student_ids(self) -> range:
        """`supervised_ids`, and the ids of the spare images that the student also trains on."""
        count = len(self.supervised_ids)
        return range(max(count, min(count + self.spare, self.settings.student_images)))

    @property
    def longest_target_side(self) -> int:
        return max(max(record.size) for record in self.images)

    @property
    def longest_side(self) -> int:
        """The longest side among the target and validation images."""
        return max(max(record.size) for record in (*self.images, *self.validation))

    @property
    def trial_scales(self) -> list[float]:
        """The input scales to try on each owner, including 1."""
        short_side = max(min(record.size) for record in self.images)
        long_side = self.longest_target_side
        scales = self.settings.fusion.scales if self.settings.guide.enabled else ()
        smaller = [scale for scale in scales if scale < 1 and scale * short_side >= _MIN_SCALED_SIDE]
        larger = [scale for scale in scales if scale > 1 and scale * long_side <= _MAX_SCALED_SIDE]
        return sorted({*smaller, 1.0, *larger})

    @property
    def sample_view_scales(self) -> list[float]:
        """The approximate scale of each prediction that an owner makes for the sample alone."""
        if self.settings.guide.measures_stability:
            return [*self.trial_scales, 1.0]
        return self.trial_scales if len(self.trial_scales) > 1 else []

    def count_validation_overlap(self) -> int:
        """Return the number of validation images that are also target images."""
        target_digests = {record.digest for record in self.images}
        return sum(record.digest in target_digests for record in self.validation)


class OwnerSettingsReader:
    """Reads the current `[owners]` table, which `ucda adapt` can rewrite while a run is in progress."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self._cached: tuple[int, OwnerSettings] | None = None

    def __call__(self) -> OwnerSettings:
        modification_time = self._directory.manifest_file.stat().st_mtime_ns
        if not self._cached or self._cached[0] != modification_time:
            self._cached = (modification_time, Manifest.load(self._directory).settings.owners)
        return self._cached[1]
