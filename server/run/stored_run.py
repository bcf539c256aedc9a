"""Opening a run directory. The code that orders the stages passes each one only the parts that it needs."""

from dataclasses import dataclass
from pathlib import Path

from ucda.common.errors import UserError
from ucda.common.models.serialisation import CONFIG_FILE
from ucda.common.protocol.generated import federation_pb2 as pb
from ucda.common.store import Store
from ucda.server.run.directory import RunDirectory
from ucda.server.run.image_set import ImageSet
from ucda.server.run.manifest import FirstRound, Manifest
from ucda.server.run.results import SourceScores
from ucda.server.run.state import RunState
from ucda.server.run.summary_schema import Summary


@dataclass(frozen=True)
class StoredRun:
    directory: RunDirectory
    manifest: Manifest
    state: RunState
    target: ImageSet
    validation: ImageSet | None

    def list_unlabelled_ids(self) -> list[int]:
        """Return the ids of the sent frames that have no mask."""
        return sorted(set(self.target.ids) - set(self.directory.inputs.masks.list_ids()))

    @classmethod
    def open(cls, path: Path) -> "StoredRun":
        directory = RunDirectory(path)
        manifest = Manifest.load(directory)
        classes = manifest.classes
        ignore_mask_path = directory.inputs.ignore_masks if manifest.ignore_mask else None
        target = ImageSet(
            pb.TARGET,
            directory.target,
            manifest.images,
            manifest.sent_ids,
            classes,
            ignore_mask_path,
            bool(manifest.anonymiser),
        )
        validation = None
        if records := manifest.validation:
            image_ids = range(len(records))
            validation = ImageSet(
                pb.VALIDATION,
                directory.validation,
                records,
                image_ids,
                classes,
                ignore_mask_path,
                bool(manifest.anonymiser),
            )
        return cls(directory, manifest, RunState.load(directory), target, validation)

    @property
    def image_sets(self) -> list[ImageSet]:
        return [self.target, self.validation] if self.validation else [self.target]


def get_final_supervision(run: StoredRun, summary: Summary) -> Store:
    """Return the supervision from the last round that did not collapse, or its correction by answers."""
    if run.manifest.parent and run.manifest.parent.learns_answers:
        return run.directory.corrected_pseudo_labels
    if run.manifest.parent or run.manifest.predecessor:
        return run.directory.inputs.supervision
    return run.directory.get_supervision_store(summary.health.round)


def get_first_round(run: StoredRun) -> FirstRound | None:
    """Return None if the run does not hold the sources' predictions before refinement."""
    if not (run.directory.path / "logits").exists():
        return None
    if run.manifest.parent:
        return run.manifest.parent.first_round
    return FirstRound(owners=run.state.owners, weights=run.state.get_result("screen 0", SourceScores).weight)


def require_finished(directory: RunDirectory) -> None:
    if not directory.manifest_file.exists():
        raise UserError(f"{directory.path}: not a run directory. Check the path.")
    if not directory.is_finished:
        raise UserError(
            f"{directory.path}: this run is not finished. The same `ucda adapt` command resumes it."
        )


def require_student(directory: RunDirectory) -> None:
    """Raise UserError unless `directory` holds a finished run with its student."""
    require_finished(directory)
    if not Manifest.load(directory).settings.student.enabled:
        raise UserError(
            f"{directory.path}: this run has no student. Its teachers are in owners/*/*/refined/source.toml."
        )
    if not (directory.model / CONFIG_FILE).exists():
        raise UserError(
            f"{directory.model}: is missing or incomplete. "
            "The `ucda adapt` command that started this run rebuilds it."
        )
