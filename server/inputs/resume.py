"""Locking a run directory, and checking that a resumed run has the inputs that it started with."""

import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ucda.common.atomic_io import ensure_private_directory, read_versioned_json, write_toml
from ucda.common.config import flatten_table
from ucda.common.errors import UserError, format_truncated_list
from ucda.common.locks import acquire_exclusive_lock
from ucda.server.run.backbone_weights import WEIGHTS_KEYS
from ucda.server.run.directory import (
    FORMAT,
    IMAGES_DIRECTORY,
    INPUTS_DIRECTORY,
    MANIFEST_FILE,
    VALIDATION_DIRECTORY,
)
from ucda.server.run.manifest import ImageRecord, Manifest
from ucda.server.run.settings import Settings
from ucda.server.run.stored_run import StoredRun

CostCheck = Callable[[StoredRun], object]
"""Raises UserError if a run that has not started would cost too much."""

_LOCK_FILE = ".ucda-run.lock"
# Written before the manifest: copies of the inputs, and the files shared with an earlier run.
_LEFTOVER_DIRECTORIES = (INPUTS_DIRECTORY, VALIDATION_DIRECTORY, "features", "logits", "prototypes")
_LEFTOVER_PATH = re.compile(
    rf"{_LOCK_FILE}|\.{MANIFEST_FILE}\.partial|{IMAGES_DIRECTORY}(/\.?(\d+\.bin|\d+-\d+\.new)(\.partial)?)?"
    rf"|({'|'.join(_LEFTOVER_DIRECTORIES)})(/.*)?"
)
# In a manifest without `overrides`, these defaults had other values, or did not follow the user's settings.
_REDERIVED_KEYS = {
    *("size", "balance", "rare_class_sampling", "feature_dropout", "fusion.memory", "fusion.trust"),
    "fusion.augment_refined",
    *("guide.longest_side", "guide.tiles", "guide.stability", "student.tiles", "student.edge_filter"),
    *("refine.steps", "refine.batch_size", "distil.steps", "distil.batch_size", "distil.crop"),
    *("labels.ema", "labels.retain", "labels.balance", "tune.crop", "tune.batch_size", "tune.head_lr"),
    *("tune.steps", "labels.opening"),
}


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Make `directory` private and lock it. If no manifest gets written, it is left as it was found."""
    if (directory / MANIFEST_FILE).exists():
        read_versioned_json(directory / MANIFEST_FILE, FORMAT)
    elif not _is_unused(directory):
        raise UserError(
            f"{directory}: already holds something that is not a run. "
            "Use a new or empty output directory (--out)."
        )
    original_mode = directory.stat().st_mode if directory.exists() else None
    ensure_private_directory(directory)
    with acquire_exclusive_lock(
        directory / _LOCK_FILE, f"{directory}: another ucda is working on this run. Wait for it, or stop it."
    ):
        try:
            yield
        finally:
            if _is_unused(directory):
                _delete_leftovers(directory, original_mode)


def _is_unused(directory: Path) -> bool:
    """Whether it is absent, empty, or holds only the files of a start that was killed before the manifest."""
    if directory.is_file():
        return False
    # A start creates the lock file first. Without it, a matching name such as images/ is the user's own.
    has_lock_file = (directory / _LOCK_FILE).exists()
    return all(
        has_lock_file
        and not path.is_symlink()
        and _LEFTOVER_PATH.fullmatch(path.relative_to(directory).as_posix())
        for path in directory.rglob("*")
    )


def _delete_leftovers(directory: Path, original_mode: int | None) -> None:
    for name in (IMAGES_DIRECTORY, *_LEFTOVER_DIRECTORIES):
        shutil.rmtree(directory / name, ignore_errors=True)
    (directory / _LOCK_FILE).unlink(missing_ok=True)
    with suppress(OSError):
        if original_mode is None:
            directory.rmdir()
        else:
            directory.chmod(original_mode)


def start_run(run: StoredRun, start_time: float, check_cost: CostCheck) -> None:
    """Write settings.toml and the first state. A new run that `check_cost` refuses leaves no files."""
    directory = run.directory
    try:
        if not run.state.stages:
            check_cost(run)
    except UserError:
        if not directory.settings_file.exists():
            directory.manifest_file.unlink()
        raise
    if directory.is_finished:
        return
    settings = run.manifest.settings.model_dump(exclude_none=True)
    if run.manifest.parent and run.manifest.parent.distils:
        del settings["student"]["enabled"]  # with it, `--from` reads the table as the parent's model
    write_toml(directory.settings_file, settings)
    # An existing state file belongs to the ServerApp, which may be running.
    if not directory.state_file.exists():
        run.state.start_timer(start_time)
        run.state.save()


def list_setting_changes(manifest: Manifest, requested: Settings, overrides: Mapping[str, Any]) -> list[str]:
    """Compare the keys that the user set, then or now. The run keeps its stored value for each default."""
    stored_values, requested_values = (
        dict(flatten_table(settings.model_dump(mode="json", exclude={"owners"})))
        for settings in (manifest.settings, requested)
    )
    compared_keys = set(dict(flatten_table(overrides)))
    if manifest.overrides is None:
        compared_keys |= requested_values.keys() - _REDERIVED_KEYS
    else:
        compared_keys |= dict(flatten_table(manifest.overrides)).keys()
    compared_keys -= {f"{key}.weights" for key in WEIGHTS_KEYS}  # compared by content
    return [
        f"{key} was {stored_values.get(key)}, now {value}"
        for key, value in requested_values.items()
        if key in compared_keys and stored_values.get(key) != value
    ]


def list_digest_changes(prefix: str, stored: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """Compare two tables of name → digest. Each description starts with `prefix` and the name."""
    changes = []
    for name in sorted({*stored, *current}):
        if name not in stored:
            changes.append(f"{prefix} {name} is new")
        elif name not in current:
            changes.append(f"{prefix} {name} is gone")
        elif stored[name] != current[name]:
            changes.append(f"{prefix} {name} has changed")
    return changes


def refuse_nested_run(path: Path, parent: StoredRun) -> None:
    if path.resolve().is_relative_to(parent.directory.path.resolve()):
        raise UserError(f"{path}: is part of the parent run. Use another output directory (--out).")


def refuse_labelled_validation(labelled: Sequence[ImageRecord], validation: Sequence[ImageRecord]) -> None:
    labelled_digests = {record.digest for record in labelled}
    if shared_names := [record.name for record in validation if record.digest in labelled_digests]:
        raise UserError(
            f"{format_truncated_list(shared_names)}: in both the labels and the validation set, "
            "which is never trained on."
        )


def refuse_changes(run_directory: Path, changes: list[str]) -> None:
    if changes:
        descriptions = format_truncated_list(changes, separator="; ")
        raise UserError(
            f"{run_directory}: holds a run with other inputs: {descriptions}.\n"
            "Give the same ones to resume it, or use another output directory (--out)."
        )
