"""Creating a run from a finished parent. The parent is only read, and is not needed afterwards."""

import hashlib
import secrets
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ucda.common.atomic_io import write_bytes
from ucda.common.data.labelled_dataset import LabelledDataset, has_digest, store_pairs
from ucda.common.data.masks import decode_mask
from ucda.common.data.supervision import VOID
from ucda.common.errors import UserError
from ucda.common.models.device import DeviceClass
from ucda.common.store import Store
from ucda.common.training.trainer import read_training_checkpoint
from ucda.server.inputs.annotations import read_masks
from ucda.server.inputs.ingestion import ingest_validation_set
from ucda.server.inputs.inherited_settings import (
    drop_unchanged_keys,
    inherit_overrides,
    read_model_architecture,
    resolve_derived_settings,
)
from ucda.server.inputs.repair import reopen_damaged_stages, report_damaged_files
from ucda.server.inputs.resume import (
    CostCheck,
    list_digest_changes,
    list_setting_changes,
    lock_run_directory,
    refuse_changes,
    refuse_labelled_validation,
    refuse_nested_run,
    start_run,
)
from ucda.server.inputs.shared_files import link_features, link_first_round
from ucda.server.run.answers import (
    MAX_ANSWERS,
    Answer,
    compute_text_digest,
    read_answers,
    read_answers_if_present,
    write_answers,
)
from ucda.server.run.backbone_weights import list_weights_changes, rebase_weights, record_weights
from ucda.server.run.critical_classes import resolve_critical_classes
from ucda.server.run.directory import RunDirectory
from ucda.server.run.manifest import ImageRecord, Manifest, Parent
from ucda.server.run.overrides import Overrides
from ucda.server.run.stored_run import StoredRun, get_final_supervision, get_first_round, require_student
from ucda.server.run.summary_schema import Summary


@dataclass(frozen=True)
class FinetuneRequest:
    """The inputs of a derived run."""

    parent_directory: Path
    overrides: Overrides
    labels: Path | None = None
    encoding: str | None = None
    source_dataset: LabelledDataset | None = None
    validation: LabelledDataset | None = None
    """None keeps the parent's validation set."""
    has_student_option: bool = False
    """`--student` was given, so a new student is distilled even if [student] describes the parent's."""
    answers_files: Sequence[Path] = ()


def open_finished_run(path: Path) -> StoredRun:
    """Raises UserError unless the run is finished, and its student, summary and masks are intact."""
    require_student(RunDirectory(path))
    run = StoredRun.open(path)
    Summary.load(run.directory.summary_file)
    masks = run.directory.inputs.masks
    if run.manifest.parent and len(masks.list_ids()) < len(run.manifest.parent.masks):
        raise UserError(f"{masks.directory}: some masks are missing. Restore them from a backup.")
    return run


@contextmanager
def create_or_resume_derived_run(
    path: Path, request: FinetuneRequest, device_class: DeviceClass, check_cost: CostCheck
) -> Iterator[StoredRun]:
    """Yield a new run in `path`, or the existing one if its inputs are the same, under an exclusive lock."""
    start_time = time.monotonic()
    directory = RunDirectory(path)
    parent = open_finished_run(request.parent_directory)
    refuse_nested_run(path, parent)
    has_labels = bool(request.labels or request.answers_files or request.source_dataset)
    may_drop_student = has_labels and not request.has_student_option
    new_overrides = drop_unchanged_keys(parent, request.overrides, may_drop_student)
    new_masks = read_masks(parent.target, request.labels, request.encoding) if request.labels else {}
    masks = _read_stored_masks(parent.directory.inputs.masks) | new_masks
    answers, has_new_answers = _merge_answers(parent, request.answers_files)
    lineage = Parent(
        id=parent.manifest.id,
        architecture=read_model_architecture(parent),
        learns=bool(new_masks or request.source_dataset),
        learns_answers=has_new_answers,
        answers=compute_text_digest((answer.pixel, answer.class_name) for answer in answers)
        if answers
        else None,
        first_round=get_first_round(parent),
        distils="student" in new_overrides.values,
        masks=_compute_mask_digests(parent.manifest, masks),
        source=request.source_dataset.compute_digest() if request.source_dataset else None,
        keeps_validation=not request.validation
        or has_digest(request.validation, parent.manifest.validation_digest),
    )
    if not (lineage.learns or lineage.learns_answers or lineage.distils):
        raise UserError("A derived run (--from) needs something new: --labels, --source-images or --student.")
    overrides = inherit_overrides(parent, new_overrides)
    weights_keys = ["student"] if lineage.distils else []

    with lock_run_directory(path):
        if directory.manifest_file.exists():
            run = StoredRun.open(path)
            manifest = run.manifest
            if manifest.overrides is None:  # started by ucda 0.1.0, which inherited none
                overrides = new_overrides
            settings = resolve_derived_settings(parent.manifest, lineage, overrides, manifest.device)
            with report_damaged_files(path):
                changes = _list_input_changes(run, parent.manifest, request, lineage)
            changes += list_setting_changes(manifest, settings, overrides.values)
            changes += list_weights_changes(manifest, settings, weights_keys)
            refuse_changes(path, changes)
            reopen_damaged_stages(run)
        else:
            settings = resolve_derived_settings(parent.manifest, lineage, overrides, device_class)
            resolve_critical_classes(settings.critical_classes, parent.manifest.classes)
            class_ids = _copy_inputs(parent, directory, masks, request.source_dataset)
            if answers:
                write_answers(directory.inputs.answers_file, answers)
            for mask in new_masks.values():
                class_ids |= set(decode_mask(mask).unique().tolist()) - {VOID}
            changed_fields = {
                "id": secrets.token_hex(16),
                "device": device_class,
                "settings": settings,
                "overrides": overrides.values,
                "weights": rebase_weights(parent.manifest, parent.directory.path, path),
                "validation": _copy_validation_set(parent, directory, request.validation, list(masks)),
                "parent": lineage.model_copy(update={"classes_labelled": sorted(class_ids)}),
            }
            if request.validation:
                changed_fields["validation_digest"] = request.validation.compute_digest()
            manifest = parent.manifest.model_copy(update=changed_fields)
        if not directory.is_finished:
            record_weights(manifest, settings, path, weights_keys).save(directory)
        run = StoredRun.open(path)
        with report_damaged_files(path):
            start_run(run, start_time, check_cost)
            yield run


def _merge_answers(parent: StoredRun, paths: Sequence[Path]) -> tuple[list[Answer], bool]:
    """Return the parent's answers with those in `paths`, and whether any of them is new or changed."""
    learnt = read_answers_if_present(parent.directory.inputs.answers_file, parent.target)
    answers = {answer.pixel: answer for answer in learnt}
    for path in paths:
        class_answers = [answer for answer in read_answers(path, parent.target) if answer.class_name]
        if not class_answers:
            raise UserError(f"{path}: no answer names a class. Continue the review.")
        answers |= {answer.pixel: answer for answer in class_answers}
    if len(answers) > MAX_ANSWERS:
        raise UserError(f"There are {len(answers):,} answers in all, expected at most {MAX_ANSWERS:,}.")
    return list(answers.values()), list(answers.values()) != learnt


def _read_stored_masks(store: Store) -> dict[int, bytes]:
    return {image_id: store[image_id] for image_id in store.list_ids()}


def _compute_mask_digests(manifest: Manifest, masks: Mapping[int, bytes]) -> dict[str, str]:
    """Hash the pixels, because the PNG bytes differ between Pillow's releases."""
    return {
        manifest.images[image_id].name: hashlib.sha256(decode_mask(mask).numpy().tobytes()).hexdigest()[:16]
        for image_id, mask in masks.items()
    }


def _copy_inputs(
    parent: StoredRun,
    directory: RunDirectory,
    masks: dict[int, bytes],
    source_dataset: LabelledDataset | None,
) -> set[int]:
    """Return the ids of the classes that occur in `source_dataset`."""
    inputs = directory.inputs
    for leftover in (inputs.path, directory.target.images.directory):
        shutil.rmtree(leftover, ignore_errors=True)
    class_ids = set()
    if source_dataset:
        classes = parent.manifest.classes
        size = parent.manifest.settings.size
        cell_counts = store_pairs([source_dataset], classes, size, inputs.source_images, inputs.source_labels)
        class_ids = set(cell_counts.nonzero().flatten().tolist())
    supervision = get_final_supervision(parent, Summary.load(parent.directory.summary_file))
    shutil.copytree(parent.target.images.directory, directory.target.images.directory)
    link_features(parent.directory, directory)
    link_first_round(parent, directory)
    shutil.copytree(parent.directory.model, inputs.parent_model)
    shutil.copytree(supervision.directory, inputs.supervision.directory)
    write_bytes(inputs.parent_summary_file, parent.directory.summary_file.read_bytes())
    if parent.target.ignore_masks:
        parent.target.ignore_masks.copy_to(inputs.ignore_masks)
    if parent.manifest.parent and parent.manifest.parent.learns and not parent.manifest.parent.distils:
        read_training_checkpoint(parent.directory.finetuning_checkpoint_file)  # raises if it is damaged
        shutil.copyfile(parent.directory.finetuning_checkpoint_file, inputs.parent_checkpoint_file)
    for image_id, mask in masks.items():
        inputs.masks[image_id] = mask
    return class_ids


def _copy_validation_set(
    parent: StoredRun, directory: RunDirectory, dataset: LabelledDataset | None, labelled_ids: list[int]
) -> list[ImageRecord]:
    """Ingest `dataset`, or else copy the parent's validation set."""
    manifest = parent.manifest
    shutil.rmtree(directory.validation.path, ignore_errors=True)
    records = manifest.validation
    if dataset:
        records = ingest_validation_set(
            dataset,
            directory.validation,
            manifest.classes,
            manifest.settings.size,
            parent.target.ignore_masks,
        )
    elif records:
        shutil.copytree(
            parent.directory.validation.path,
            directory.validation.path,
            ignore=shutil.ignore_patterns("logits", "prototypes", "anonymised"),
        )
    refuse_labelled_validation([manifest.images[image_id] for image_id in labelled_ids], records)
    return records


def _list_input_changes(
    run: StoredRun, parent_manifest: Manifest, request: FinetuneRequest, lineage: Parent
) -> list[str]:
    stored = run.manifest.parent
    if not stored or stored.id != lineage.id:
        return ["it is not derived from that run"]
    # Not `stored.masks`: ucda 0.1.0 recorded digests of the PNG bytes there.
    stored_digests = _compute_mask_digests(run.manifest, _read_stored_masks(run.directory.inputs.masks))
    changes = list_digest_changes("the mask of", stored_digests, lineage.masks)
    if stored.answers != lineage.answers:
        changes.append("the answers differ")
    if not has_digest(request.source_dataset, stored.source):
        changes.append("the source data differ")
    if (stored.learns, stored.distils) != (lineage.learns, lineage.distils):
        changes.append("--labels or --student was given then or now, and not both times")
    validation_digests = (
        request.validation.list_digests() if request.validation else [parent_manifest.validation_digest]
    )
    if run.manifest.validation_digest not in validation_digests:
        changes.append("the validation set differs")
    return changes
