"""The federation directory, which contains the keys, the owner registry and the submitted runs."""

import secrets
from base64 import urlsafe_b64encode
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from ucda.common.atomic_io import create_private_directory, write_bytes, write_secret, write_toml
from ucda.common.config import Config
from ucda.common.errors import UserError
from ucda.common.locks import is_locked
from ucda.common.protocol import keys
from ucda.common.protocol.invitation import Address, AddressText, Invitation
from ucda.common.protocol.limits import Budget
from ucda.server.federation import certificates
from ucda.server.federation.owner_registry import OwnerRegistry
from ucda.server.federation.recalls import Recalls
from ucda.server.federation.run_queue import QueuedRun

SETTINGS_FILE = "federation.toml"
DIRECTORY_VARIABLE = "UCDA_FEDERATION"
MAX_ENDED_RUNS = 20


class FederationSettings(Config):
    format: Literal[1] = 1
    address: AddressText
    """The address that owners connect to."""
    listen: AddressText
    """The address that nginx listens on."""


@dataclass(frozen=True)
class Federation:
    """The paths and the stored state of one federation directory."""

    directory: Path

    @classmethod
    def open(cls, directory: Path) -> "Federation":
        if not (directory / SETTINGS_FILE).is_file():
            raise UserError(
                f"{directory}: not a federation directory ({SETTINGS_FILE} is missing). "
                "`ucda federation init` creates one."
            )
        return cls(directory)

    @classmethod
    def create(cls, directory: Path, address: Address, listen: Address | None) -> "Federation":
        if address.host in ("0.0.0.0", "::"):
            raise UserError(
                f"Owners cannot connect to {address}. Pass this machine's host name as --address."
            )
        listen_address = listen or _get_default_listen_address(address)
        settings = FederationSettings(address=str(address), listen=str(listen_address))
        with create_private_directory(directory):
            federation = cls(directory)
            keys.write_key(federation.key_file, keys.generate_key())
            write_secret(federation.executor_secret_file, secrets.token_hex(32).encode())
            federation.certificates.create(address.host)
            write_toml(directory / SETTINGS_FILE, settings.model_dump())
            federation.renew_certificates()
        return federation

    @cached_property
    def settings(self) -> FederationSettings:
        return FederationSettings.read(self.directory / SETTINGS_FILE)

    @property
    def key_file(self) -> Path:
        return self.directory / "keys" / "coordinator.key"

    @property
    def coordinator_fingerprint(self) -> str:
        return keys.compute_fingerprint(keys.read_key(self.key_file).public_key())

    @property
    def executor_secret_file(self) -> Path:
        return self.directory / "keys" / "superexec.secret"

    @property
    def certificates(self) -> certificates.Certificates:
        return certificates.Certificates(self.directory / "keys")

    @property
    def invitation_file(self) -> Path:
        return self.directory / "invitation.toml"

    @property
    def flower_home(self) -> Path:
        return self.directory / "flower"

    @property
    def lock_file(self) -> Path:
        return self.directory / ".up.lock"

    @property
    def is_running(self) -> bool:
        return is_locked(self.lock_file)

    @property
    def owner_registry(self) -> OwnerRegistry:
        return OwnerRegistry(self.directory / "roster")

    @property
    def invitation(self) -> Invitation:
        return Invitation(
            address=self.settings.address,
            coordinator_key=keys.format_public_key(keys.read_key(self.key_file).public_key()),
            authority=self.certificates.authority_certificate_file.read_text(),
        )

    def get_queued_run(self, run_id: str) -> QueuedRun:
        return QueuedRun(self.directory / "runs" / run_id)

    def list_queued_runs(self) -> list[QueuedRun]:
        """Return all queue entries, ordered by when they were submitted or ended, oldest first."""
        paths = sorted(self.directory.glob("runs/*/outcome"), key=lambda path: path.stat().st_mtime)
        return [QueuedRun(path.parent) for path in paths]

    def list_open_runs(self) -> list[QueuedRun]:
        """Return the runs that have no outcome yet, ordered by submit time, oldest first."""
        open_runs = (queued_run for queued_run in self.list_queued_runs() if queued_run.is_open)
        return sorted(open_runs, key=lambda queued_run: queued_run.submit_time)

    def delete_old_runs(self) -> None:
        """Delete the queue entries of ended runs, except for the latest MAX_ENDED_RUNS."""
        ended_runs = [queued_run for queued_run in self.list_queued_runs() if not queued_run.is_open]
        for queued_run in ended_runs[:-MAX_ENDED_RUNS]:
            queued_run.delete()

    @property
    def recalls(self) -> Recalls:
        return Recalls(self.directory / "recalls")

    def list_recalls(self, fingerprints: Container[str] | None = None) -> dict[str, dict[str, str]]:
        """Map each run id to the registered owners (name → fingerprint) that must delete its frames.

        If `fingerprints` is given, only those owners are included.
        """
        owners = self.owner_registry.read_fingerprints()
        if fingerprints is not None:
            owners = {
                name: fingerprint for name, fingerprint in owners.items() if fingerprint in fingerprints
            }
        return self.recalls.list_pending(owners)

    def _get_budget_path(self, fingerprint: str) -> Path:
        return self.directory / "budgets" / f"{urlsafe_b64encode(fingerprint.encode()).decode()}.json"

    def read_budget(self, fingerprint: str) -> Budget | None:
        """Return the budget that the owner with this key last stated, if it has stated one."""
        with suppress(FileNotFoundError, ValidationError):
            return Budget.model_validate_json(self._get_budget_path(fingerprint).read_bytes())
        return None

    def write_budget(self, fingerprint: str, budget: Budget) -> None:
        write_bytes(self._get_budget_path(fingerprint), budget.model_dump_json().encode())

    def renew_certificates(self, force: bool = False) -> None:
        """Reissue each certificate that is close to expiry, and keep the invitation file up to date."""
        files = self.certificates
        address = self.settings.address
        if (
            certificates.get_remaining_validity(files.authority_certificate_file)
            < certificates.AUTHORITY_MARGIN
        ):
            files.issue_authority()
        is_invitation_stale = (
            not self.invitation_file.exists() or Invitation.read(self.invitation_file) != self.invitation
        )
        if (
            force
            or is_invitation_stale
            or certificates.get_remaining_validity(files.server_certificate_file) < certificates.SERVER_MARGIN
        ):
            files.issue_server(Address.parse(address).host)
        if is_invitation_stale:
            write_toml(self.invitation_file, self.invitation.model_dump(), multiline=True)


def _get_default_listen_address(address: Address) -> Address:
    """Return the loopback address if `address` is one, and otherwise the address of all interfaces."""
    if address.is_loopback:
        return Address(address.host.replace("localhost", "127.0.0.1"), address.port)
    return Address("::" if ":" in address.host else "0.0.0.0", address.port)
