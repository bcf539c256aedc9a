"""Recalls frames, either from every owner of one run or from one owner for every run."""

from pathlib import Path
from typing import Any

from ucda.common.atomic_io import read_versioned_json, write_bytes
from ucda.common.errors import UserError
from ucda.server.federation.directory import Federation
from ucda.server.run.directory import FORMAT, MANIFEST_FILE

CANCELLED_MARKER = "cancelled"
"""Name of a marker file in the run directory, which outlives the run's queue entry."""


def cancel_run(federation: Federation, run_reference: Path) -> str:
    """Stop the run with the directory or id `run_reference`, recall its frames and return its id."""
    run_id, run_directory = _find_run(federation, run_reference)
    manifest = _read_manifest(run_directory)
    has_directory = manifest.get("id") == run_id
    owners = manifest["owners"] if has_directory else federation.owner_registry.read_fingerprints()
    queued_run = federation.get_queued_run(run_id)
    if queued_run.is_open:
        queued_run.record_outcome(f"{run_directory}: cancelled with `ucda federation cancel`.")
    federation.recalls.add(run_id, owners.values())
    if has_directory:
        write_bytes(run_directory / CANCELLED_MARKER, b"")
    return run_id


def remove_owner(federation: Federation, name: str) -> None:
    """Remove the owner `name` from the registry, and recall its frames of every unfinished run.

    A node deletes all frames when its key is rejected. The recalls cover a key that is added again
    before the node has been rejected.
    """
    fingerprint = federation.owner_registry.remove_owner(name)
    for queued_run in federation.list_queued_runs():
        if fingerprint and not queued_run.is_finished:
            federation.recalls.add(queued_run.directory.name, [fingerprint])


def _read_manifest(run_directory: Path) -> dict[str, Any]:
    """Read run.json. Return {} if it is missing or corrupt, because the frames must still be recalled."""
    try:
        return read_versioned_json(run_directory / MANIFEST_FILE, FORMAT)
    except (OSError, UserError):
        return {}


def _find_run(federation: Federation, run_reference: Path) -> tuple[str, Path]:
    """Return the id and the directory of the run whose directory or id is `run_reference`."""
    manifest = _read_manifest(run_reference)
    if manifest.get("federation") == federation.coordinator_fingerprint:
        return manifest["id"], run_reference
    for queued_run in reversed(federation.list_queued_runs()):
        run_id = queued_run.directory.name
        if str(run_reference) == run_id or (
            not manifest and run_reference.resolve() == queued_run.run_directory
        ):
            return run_id, queued_run.run_directory
    raise UserError(
        f"{run_reference}: neither the directory nor the id of a run of the federation "
        f"{federation.directory}."
    )
