"""The local files behind `student.weights` and `guide.weights`, identified by content and not by path."""

import os
from collections.abc import Iterable
from pathlib import Path

from ucda.common.data.images import compute_file_digest
from ucda.common.errors import UserError
from ucda.server.run.manifest import Manifest, WeightsRecord
from ucda.server.run.settings import Settings

WEIGHTS_KEYS = ("student", "guide")


def _get_path(settings: Settings, key: str) -> Path | None:
    table = getattr(settings, key)
    return Path(table.weights) if table.enabled and table.weights else None


def record_weights(
    manifest: Manifest, settings: Settings, run_directory: Path, keys: Iterable[str] = WEIGHTS_KEYS
) -> Manifest:
    """Return `manifest` with the paths that `settings` gives for `keys`, and the digests of those files."""
    records = dict(manifest.weights)
    tables = {}
    for key in keys:
        records.pop(key, None)
        if path := _get_path(settings, key):
            relative_path = os.path.relpath(path, run_directory.resolve())
            records[key] = WeightsRecord(digest=compute_file_digest(path), relative_path=relative_path)
            tables[key] = getattr(manifest.settings, key).model_copy(update={"weights": str(path)})
    return manifest.model_copy(
        update={"weights": records, "settings": manifest.settings.model_copy(update=tables)}
    )


def rebase_weights(manifest: Manifest, old_directory: Path, new_directory: Path) -> dict[str, WeightsRecord]:
    """Return the records of the run in `old_directory`, with their paths relative to `new_directory`."""
    records = {}
    for key, record in manifest.weights.items():
        path = old_directory.resolve() / record.relative_path
        relative_path = os.path.relpath(path, new_directory.resolve())
        records[key] = record.model_copy(update={"relative_path": relative_path})
    return records


def list_weights_changes(
    manifest: Manifest, requested: Settings, keys: Iterable[str] = WEIGHTS_KEYS
) -> list[str]:
    changes = []
    for key in keys:
        stored_path = _get_path(manifest.settings, key)
        requested_path = _get_path(requested, key)
        if requested_path and (record := manifest.weights.get(key)):
            if compute_file_digest(requested_path) != record.digest:
                changes.append(f"{key}.weights ({requested_path}) has changed")
        elif stored_path != requested_path:
            changes.append(f"{key}.weights was {stored_path}, now {requested_path}")
    return changes


def locate_weights(manifest: Manifest, run_directory: Path, key: str) -> str | None:
    """Find the file that the run started with, at its recorded path or relative to a moved run."""
    if not (recorded_path := _get_path(manifest.settings, key)):
        return None
    record = manifest.weights.get(key)
    candidates = [recorded_path]
    if record:
        candidates.append((run_directory.resolve() / record.relative_path).resolve())
    for path in candidates:
        if path.is_file() and (not record or compute_file_digest(path) == record.digest):
            return str(path)
    problem = "has changed" if any(path.is_file() for path in candidates) else "is missing"
    raise UserError(
        f"{run_directory}: its {key}.weights, {recorded_path}, {problem}. Restore that file"
        + (f", there or at {candidates[-1]}." if candidates[-1] != recorded_path else ".")
    )
