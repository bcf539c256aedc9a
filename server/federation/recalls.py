"""Pending requests for owners to delete a run's frames, stored as one empty file per run and key."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterable
from pathlib import Path

from ucda.common.atomic_io import write_bytes


class Recalls:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def _get_path(self, run_id: str, fingerprint: str) -> Path:
        return self._directory / f"{run_id}.{urlsafe_b64encode(fingerprint.encode()).decode()}"

    def add(self, run_id: str, fingerprints: Iterable[str]) -> None:
        for fingerprint in fingerprints:
            write_bytes(self._get_path(run_id, fingerprint), b"")

    def remove(self, run_id: str, fingerprint: str) -> None:
        self._get_path(run_id, fingerprint).unlink(missing_ok=True)

    def list_pending(self, owners: dict[str, str]) -> dict[str, dict[str, str]]:
        """Map each run id to the `owners` (name → fingerprint) that have not confirmed the deletion."""
        names_by_fingerprint = {fingerprint: name for name, fingerprint in owners.items()}
        pending: dict[str, dict[str, str]] = {}
        for path in sorted(self._directory.glob("[0-9a-f]*.*=")):
            fingerprint = urlsafe_b64decode(path.suffix[1:]).decode()
            if fingerprint in names_by_fingerprint:
                pending.setdefault(path.stem, {})[names_by_fingerprint[fingerprint]] = fingerprint
        return pending
