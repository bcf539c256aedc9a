"""What a run on new frames inherits from the finished run that it continues, which is only read."""

import shutil
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain, zip_longest
from math import ceil
from statistics import median_low

import numpy as np

from ucda.common.config import merge_tables
from ucda.common.errors import UserError
from ucda.common.progress import logger
from ucda.common.store import Store
from ucda.server.inputs.ingestion import compute_media_digests
from ucda.server.inputs.inherited_settings import read_model_architecture
from ucda.server.inputs.shared_files import link_features
from ucda.server.media.media_files import MediaFiles
from ucda.server.run.backbone_weights import locate_weights
from ucda.server.run.directory import RunDirectory
from ucda.server.run.manifest import ImageRecord, Predecessor, format_path
from ucda.server.run.overrides import Overrides
from ucda.server.run.recipe import REALTIME
from ucda.server.run.stored_run import StoredRun, get_final_supervision
from ucda.server.run.summary_schema import Summary

# Earlier frames that the student trains on again, for each new one.
_REPLAY_RATIO = 1 / 3
_KEPT_KEYS = {"recipe", "size", "fps", "near_duplicate", "max_images", "rounds", "fusion", "guide", "disk_gb"}


def inherit_first_run_overrides(previous: StoredRun, overrides: Overrides) -> Overrides:
    """Return `overrides` over the previous run's settings. The step counts follow the new frames."""
    manifest = previous.manifest
    stored = manifest.overrides or {}
    student = read_model_architecture(previous).model_dump(mode="json", exclude_none=True)
    if stored.get("student", {}).get("backbone") == REALTIME:
        student["backbone"] = REALTIME
    kept = manifest.settings.model_dump(mode="json", include=_KEPT_KEYS, exclude_none=True)
    inherited = merge_tables(kept, stored) | {"student": student}
    for key in ("student", "guide"):
        if weights := locate_weights(manifest, previous.directory.path, key):
            inherited = merge_tables(inherited, {key: {"weights": weights}})
    values = merge_tables(inherited, overrides.values)
    if {"enabled": True} | values["student"] != {"enabled": True} | inherited["student"]:
        raise UserError(
            "With new images, the student keeps its architecture. "
            "Change it afterwards, with `ucda adapt --from RUN --student NAME`."
        )
    return replace(overrides, values=values)


def _list_known_digests(previous: StoredRun) -> set[str]:
    predecessor = previous.manifest.predecessor
    return {record.digest for record in previous.manifest.images} | set(
        predecessor.known_digests if predecessor else ()
    )


def drop_known_files(media: MediaFiles, previous: StoredRun) -> MediaFiles:
    """Remove the files that an earlier run had, under any name, so that a directory may simply grow."""
    known_digests = _list_known_digests(previous)
    digests = compute_media_digests(media)
    names = [name for name in media.names if digests[format_path(name)] not in known_digests]
    if not names:
        raise UserError(f"{media.directory}: has no file that is new since {previous.directory.path}.")
    if known_count := len(media.names) - len(names):
        logger.info(f"{known_count} of {len(media.names)} files were in an earlier run, and are skipped.")
    return replace(media, names=names)


def _select_replayed_ids(previous: StoredRun, sent_count: int) -> list[int]:
    """Return the labelled frames that have pseudo-labels, and a sample with equally many from each run."""
    supervised_ids = previous.manifest.supervised_ids
    labelled_ids = [
        image_id for image_id in previous.directory.inputs.masks.list_ids() if image_id in supervised_ids
    ]
    ids_by_run = defaultdict(list)
    for image_id in np.random.default_rng(0).permutation(len(supervised_ids)).tolist():
        if image_id not in labelled_ids:
            ids_by_run[previous.manifest.images[image_id].run].append(image_id)
    interleaved_ids = [
        image_id
        for image_id in chain.from_iterable(zip_longest(*ids_by_run.values()))
        if image_id is not None
    ]
    return sorted(labelled_ids + interleaved_ids[: ceil(_REPLAY_RATIO * sent_count)])


def _copy_earlier_frames(
    previous: StoredRun, supervision: Store, directory: RunDirectory, image_ids: list[int], first_id: int
) -> list[ImageRecord]:
    """Store those frames, with any pseudo-labels and masks, under the ids from `first_id`."""
    records = []
    for new_id, image_id in enumerate(image_ids, first_id):
        directory.target.images[new_id] = previous.target.images[image_id]
        if image_id in previous.manifest.supervised_ids:
            directory.inputs.supervision[new_id] = supervision[image_id]
        if image_id in previous.directory.inputs.masks:
            directory.inputs.masks[new_id] = previous.directory.inputs.masks[image_id]
        record = previous.manifest.images[image_id]
        if not record.run:  # the prefix keeps the name apart from those of the new frames
            run_id = previous.manifest.id
            record = record.model_copy(update={"run": run_id, "name": f"run-{run_id[:8]}/{record.name}"})
        records.append(record)
    return records


def inherit_inputs(
    previous: StoredRun,
    directory: RunDirectory,
    owners: Mapping[str, str],
    records: list[ImageRecord],
    sent_count: int,
) -> tuple[list[ImageRecord], Predecessor]:
    """Copy the previous student and some earlier frames. Return `records` with those frames inserted."""
    summary = Summary.load(previous.directory.summary_file)
    supervision = get_final_supervision(previous, summary)
    replayed_ids = _select_replayed_ids(previous, sent_count)
    other_labelled_ids = sorted(set(previous.directory.inputs.masks.list_ids()) - set(replayed_ids))
    images = directory.target.images
    for image_id in reversed(range(sent_count, len(records))):
        images.get_path(image_id).replace(images.get_path(image_id + len(replayed_ids)))
    sent = records[:sent_count]
    replayed = _copy_earlier_frames(previous, supervision, directory, replayed_ids, sent_count)
    records = sent + replayed + records[sent_count:]
    records += _copy_earlier_frames(previous, supervision, directory, other_labelled_ids, len(records))
    manifest = previous.manifest
    shutil.copytree(previous.directory.model, directory.inputs.parent_model)
    link_features(previous.directory, directory)
    has_same_frame_size = median_low(manifest.sent_sizes) == median_low(record.size for record in sent)
    return records, Predecessor(
        id=manifest.id,
        image_count=manifest.sent_image_total,
        replay_count=len(replayed_ids),
        known_digests=sorted(_list_known_digests(previous)),
        scales={
            name: owner.scale
            for name, owner in summary.owners.items()
            if has_same_frame_size and not owner.excluded and owners.get(name) == manifest.owners[name]
        },
    )
