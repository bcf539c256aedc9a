"""Validating a first run's inputs, and creating its directory or resuming it."""

import secrets
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ucda.common.data.classes import ClassSet
from ucda.common.data.labelled_dataset import LabelledDataset, has_digest
from ucda.common.errors import UserError, format_truncated_list
from ucda.common.models.device import DeviceClass
from ucda.common.models.model_digest import is_same_model
from ucda.common.progress import logger
from ucda.server.inputs import continuation
from ucda.server.inputs.ingestion import compute_media_digests, ingest_media, ingest_validation_set
from ucda.server.inputs.inherited_settings import inspect_student
from ucda.server.inputs.repair import reopen_damaged_stages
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
from ucda.server.media.ignore_mask import IgnoreMasks
from ucda.server.media.media_files import MediaFiles
from ucda.server.run.backbone_weights import list_weights_changes, record_weights
from ucda.server.run.critical_classes import resolve_critical_classes
from ucda.server.run.directory import RunDirectory
from ucda.server.run.manifest import Manifest, format_path
from ucda.server.run.overrides import Overrides
from ucda.server.run.recipe import Workload, resolve_settings
from ucda.server.run.settings import Settings
from ucda.server.run.stored_run import StoredRun


@dataclass(frozen=True)
class AdaptRequest:
    """The inputs of a first run."""

    images: Path
    classes: ClassSet
    owners: Mapping[str, str]
    """As `Manifest.owners`."""
    overrides: Overrides
    federation_fingerprint: str | None = None
    ignore_mask: Path | None = None
    validation: LabelledDataset | None = None
    purpose: str = ""
    anonymiser: str | None = None
    """As `Manifest.anonymiser`."""
    has_owner_option: bool = False
    """`--owner` was given, so `owners` is the user's choice and not the whole roster."""
    previous: StoredRun | None = None
    """The finished run to continue."""

    def resolve_settings(self, workload: Workload) -> Settings:
        return resolve_settings(self.overrides.values, workload, self.overrides.config_name)


@contextmanager
def create_or_resume_run(
    path: Path, request: AdaptRequest, device_class: DeviceClass, check_cost: CostCheck
) -> Iterator[StoredRun]:
    """Yield a new run in `path`, or the existing one if its inputs are the same, under an exclusive lock."""
    start_time = time.monotonic()
    directory = RunDirectory(path)
    # These lack only the defaults that depend on the frames and on the student's backbone.
    draft_settings = request.resolve_settings(Workload(device_class))
    resolve_critical_classes(draft_settings.critical_classes, request.classes)
    media = MediaFiles.find(request.images)
    if previous := request.previous:
        refuse_nested_run(path, previous)
        media = continuation.drop_known_files(media, previous)
    ignore_masks = IgnoreMasks(request.ignore_mask) if request.ignore_mask else None
    if draft_settings.guide.enabled:
        draft_settings.guide.architecture.create_backbone()  # fails now for a wrong name or a failed download
    workload = inspect_student(draft_settings, Workload(device_class, is_continuation=bool(previous)))
    with lock_run_directory(path):
        if directory.manifest_file.exists():
            _prepare_resume(StoredRun.open(path), request, media, workload)
        else:
            _check_quorum(draft_settings, request.owners)
            manifest = _ingest_inputs(directory, request, media, ignore_masks, draft_settings, workload)
            record_weights(manifest, draft_settings, path).save(directory)
            if overlap_count := manifest.count_validation_overlap():
                logger.warning(
                    f"{overlap_count} validation images are also among --images. "
                    "They are trained on, without their masks."
                )
        run = StoredRun.open(path)
        start_run(run, start_time, check_cost)
        yield run


def _ingest_inputs(
    directory: RunDirectory,
    request: AdaptRequest,
    media: MediaFiles,
    ignore_masks: IgnoreMasks | None,
    draft_settings: Settings,
    workload: Workload,
) -> Manifest:
    for leftover in (directory.target.images.directory, directory.validation.path, directory.inputs.path):
        shutil.rmtree(leftover, ignore_errors=True)
    images = ingest_media(media, directory.target.images, draft_settings, ignore_masks)
    records = images.sent + images.spare + images.near_duplicates
    predecessor = None
    if request.previous:
        records, predecessor = continuation.inherit_inputs(
            request.previous, directory, request.owners, records, len(images.sent)
        )
    if ignore_masks:
        ignore_masks.copy_to(directory.inputs.ignore_masks)
    frame_sizes = [record.size for record in images.sent]
    settings = request.resolve_settings(
        replace(workload, frame_sizes=frame_sizes, spare_count=len(images.spare))
    )
    validation_records = []
    if request.validation:
        validation_records = ingest_validation_set(
            request.validation, directory.validation, request.classes, settings.size, ignore_masks
        )
    refuse_labelled_validation(
        [records[index] for index in directory.inputs.masks.list_ids()], validation_records
    )
    return Manifest(
        id=secrets.token_hex(16),
        device=workload.device,
        image_folder=format_path(media.directory.resolve()),
        classes=request.classes,
        owners=request.owners,
        federation=request.federation_fingerprint,
        purpose=request.purpose,
        anonymiser=request.anonymiser,
        settings=settings,
        overrides=request.overrides.values,
        predecessor=predecessor,
        images=records,
        held_back=len(records) - len(images.sent),
        spare=len(images.spare),
        validation=validation_records,
        validation_digest=request.validation.compute_digest() if request.validation else None,
        ignore_mask=ignore_masks.compute_digest() if ignore_masks else None,
    )


def _check_quorum(settings: Settings, owners: Mapping[str, str]) -> None:
    if (settings.owners.minimum or 0) > len(owners):
        raise UserError(f"owners.minimum is {settings.owners.minimum}, but the run has only {len(owners)}.")


def _prepare_resume(run: StoredRun, request: AdaptRequest, media: MediaFiles, workload: Workload) -> None:
    """Refuse changed inputs, and store what may differ: [owners], the weights' paths and source digests."""
    manifest = run.manifest
    requested = request.resolve_settings(
        replace(workload, device=manifest.device, frame_sizes=manifest.sent_sizes, spare_count=manifest.spare)
    )
    refuse_changes(run.directory.path, _list_input_changes(manifest, request, media, requested))
    if manifest.anonymiser != request.anonymiser and "send images" not in run.state.stages:
        manifest = _replace_anonymiser(run, request.anonymiser)
    _check_quorum(requested, manifest.owners)
    reopen_damaged_stages(run)
    if run.directory.is_finished:
        return
    changes: dict[str, Any] = {"settings": manifest.settings.model_copy(update={"owners": requested.owners})}
    if not request.federation_fingerprint:
        changes["owners"] = dict(request.owners)
    updated = record_weights(manifest.model_copy(update=changes), requested, run.directory.path)
    if updated != run.manifest:
        updated.save(run.directory)


def _replace_anonymiser(run: StoredRun, anonymiser: str | None) -> Manifest:
    """The choice can change until the owners have been contacted."""
    if run.state.stages:
        option = f"the anonymiser {run.manifest.anonymiser}" if run.manifest.anonymiser else "--no-blur"
        refuse_changes(run.directory.path, [f"it has begun to send its frames with {option}"])
    for image_set in run.image_sets:
        shutil.rmtree(image_set.directory.anonymised_images.directory, ignore_errors=True)
    return run.manifest.model_copy(update={"anonymiser": anonymiser})


def _list_input_changes(
    manifest: Manifest, request: AdaptRequest, media: MediaFiles, requested: Settings
) -> list[str]:
    changes = ["it was started with --from and without --images"] if manifest.parent else []
    if (manifest.predecessor and manifest.predecessor.id) != (
        request.previous and request.previous.manifest.id
    ):
        changes.append(f"it continues {'another run' if manifest.predecessor else 'no run'} (--from)")
    changes += list_setting_changes(manifest, requested, request.overrides.values)
    changes += list_weights_changes(manifest, requested)
    compared_fields = {"classes", "merges", "left_out"}
    if manifest.classes.model_dump(include=compared_fields) != request.classes.model_dump(
        include=compared_fields
    ):
        changes.append(f"the classes were {format_truncated_list(manifest.classes.classes)}, and now differ")
    if manifest.purpose != request.purpose:
        changes.append(f"its purpose was {manifest.purpose!r}")
    if request.has_owner_option and manifest.owners != request.owners:
        changes.append(f"its owners were {format_truncated_list(sorted(manifest.owners))}")
    if manifest.federation != request.federation_fingerprint:
        changes.append(f"its owners were {'another federation' if manifest.federation else 'local sources'}")
    elif not manifest.federation:  # a roster may change: the run keeps those of its owners that are on it
        unchanged = {
            name: digest
            for name, digest in request.owners.items()
            if is_same_model(manifest.owners.get(name), digest)
        }
        changes += list_digest_changes("source", manifest.owners | unchanged, request.owners)
    if manifest.ignore_mask != (
        IgnoreMasks(request.ignore_mask).compute_digest() if request.ignore_mask else None
    ):
        changes.append("the ignore mask differs")
    if not has_digest(request.validation, manifest.validation_digest):
        changes.append("the validation set differs")
    stored_digests = {
        record.video or record.name: record.digest for record in manifest.images if not record.run
    }
    return changes + list_digest_changes("image", stored_digests, compute_media_digests(media))
