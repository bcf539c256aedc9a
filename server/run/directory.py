"""The paths inside a run directory."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from ucda.common.store import Store

FORMAT = 1
MANIFEST_FILE = "run.json"
IMAGES_DIRECTORY = "images"
INPUTS_DIRECTORY = "ucda-inputs"
VALIDATION_DIRECTORY = "ucda-validation"


def compute_feature_file_name(encoded_image: bytes) -> str:
    return hashlib.sha256(encoded_image).hexdigest()[:32]


class InputsDirectory:
    """What a run was given besides its images. All but `ignore_masks` come with --from."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.ignore_masks = path / "ignore-mask"
        self.parent_model = path / "model"
        self.parent_checkpoint_file = path / "tuned.pt"
        self.parent_summary_file = path / "summary.json"
        self.answers_file = path / "answers.jsonl"
        self.supervision = Store(path / "supervision")
        self.masks = Store(path / "masks")
        self.source_images = Store(path / "source-images")
        self.source_labels = Store(path / "source-labels")


@dataclass(frozen=True)
class ImageSetDirectory:
    """The files of the target set or of the validation set."""

    path: Path

    @property
    def images(self) -> Store:
        return Store(self.path / IMAGES_DIRECTORY)

    @property
    def anonymised_images(self) -> Store:
        return Store(self.path / "anonymised")

    @property
    def masks(self) -> Store:
        """The ground truth, which only the validation set has."""
        return Store(self.path / "masks")

    def get_logits_store(self, revision: int | str, owner: str) -> Store:
        return Store(self.path / "logits" / str(revision) / owner)

    def get_prototypes_store(self, revision: int | str, owner: str) -> Store:
        """Return the store of each shard's prototype sums and counts, keyed by the shard's first image."""
        return Store(self.path / "prototypes" / str(revision) / owner)


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest_file = path / MANIFEST_FILE
        self.settings_file = path / "settings.toml"
        self.state_file = path / "ledger.json"
        self.summary_file = path / "summary.json"
        self.report_file = path / "report.html"
        self.distillation_checkpoint_file = path / "student.pt"
        self.finetuning_checkpoint_file = path / "tuned.pt"
        self.answers_checkpoint_file = path / "answers.pt"
        self.model = path / "model"
        self.teacher_model = path / "teacher"
        self.tuned_teacher_model = path / "tuned-teacher"
        self.features = path / "features"
        self.labelled_views = path / "views"
        self.local_owners = path / "owners"
        self.dry_run = path / "dry-run"
        self.inputs = InputsDirectory(path / INPUTS_DIRECTORY)
        self.target = ImageSetDirectory(path)
        self.validation = ImageSetDirectory(path / VALIDATION_DIRECTORY)
        self.offline_pseudo_labels = Store(path / "supervision" / "offline")
        self.corrected_pseudo_labels = Store(path / "supervision" / "corrected")

    def get_supervision_store(self, round_index: int) -> Store:
        """Return the store of the fused predictions after that round. Round 0 is before refinement."""
        return Store(self.path / "supervision" / str(round_index))

    @property
    def is_finished(self) -> bool:
        """The summary is written last."""
        return self.summary_file.exists()
