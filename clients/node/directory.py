"""A node directory, which holds the owner's key, the invitation and the node's latest health status."""

import json
import secrets
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from pydantic import Field

from ucda.common.atomic_io import create_private_directory, write_bytes, write_json, write_secret, write_toml
from ucda.common.config import Config
from ucda.common.errors import UserError
from ucda.common.locks import is_locked
from ucda.common.protocol import keys
from ucda.common.protocol.invitation import Invitation

if TYPE_CHECKING:
    from ucda.clients.node.connection import Route

SETTINGS_FILE = "node.toml"
HEALTH_TIMEOUT_SECONDS = 60
"""The maximum age of the last response in a healthy node, which polls at least every 25 s."""


class NodeSettings(Config):
    format: Literal[1] = 1
    source: str
    """The path of the source file. A relative path is resolved against the node directory."""
    proxy: str | None = Field(None, pattern=r"^((https?|socks5h?)://)?([^/\s]+@)?[\w.\[\]:-]+/?$")
    """The proxy URL, which overrides HTTPS_PROXY."""
    extra_ca: str = ""
    """Additional trusted certificates in PEM format, for a proxy that inspects TLS."""
    device: str | None = None
    """Where the model runs. None is "auto"."""


@dataclass(frozen=True)
class Health:
    contact: float = 0
    """The Unix time of the coordinator's last response."""
    problem: str = ""


@dataclass(frozen=True)
class Node:
    directory: Path

    @classmethod
    def open(cls, directory: Path) -> "Node":
        if not (directory / SETTINGS_FILE).is_file():
            raise UserError(f"{directory}: not a node directory. Create one with `ucda node init`.")
        return cls(directory)

    @classmethod
    def create(
        cls,
        directory: Path,
        invitation: Invitation,
        source: Path,
        proxy: str | None,
        extra_ca: Path | None,
        device: str | None = None,
    ) -> "Node":
        """Create or update a node. An existing node keeps its key, state and any omitted settings."""
        node = cls(directory)
        settings_path = directory / SETTINGS_FILE
        node_exists = settings_path.exists()
        options = {
            "source": str(source.absolute()),
            "proxy": proxy,
            "device": device,
            "extra_ca": extra_ca and _read_certificates(extra_ca),
        }
        saved_settings = NodeSettings.read(settings_path).model_dump(exclude_none=True) if node_exists else {}
        overrides = {key: value for key, value in options.items() if value}
        settings = NodeSettings.parse(saved_settings | overrides, "The options")
        with nullcontext() if node_exists else create_private_directory(directory):
            if not node.key_file.exists():
                keys.write_key(node.key_file, keys.generate_key())
            write_bytes(node.public_key_file, f"{keys.format_public_key(node.key.public_key())}\n".encode())
            write_secret(node.executor_secret_file, secrets.token_hex(32).encode())
            write_toml(directory / "invitation.toml", invitation.model_dump())
            write_toml(settings_path, settings.model_dump(exclude_none=True))
            node.write_flower_config()
        return node

    @cached_property
    def settings(self) -> NodeSettings:
        return NodeSettings.read(self.directory / SETTINGS_FILE)

    @cached_property
    def invitation(self) -> Invitation:
        return Invitation.read(self.directory / "invitation.toml")

    @cached_property
    def key(self) -> keys.PrivateKey:
        return keys.read_key(self.key_file)

    @property
    def fingerprint(self) -> str:
        return keys.compute_fingerprint(self.key.public_key())

    @property
    def key_file(self) -> Path:
        return self.directory / "owner.key"

    @property
    def public_key_file(self) -> Path:
        return self.directory / "owner.pub"

    @property
    def source_file(self) -> Path:
        return self.directory / self.settings.source

    @property
    def state_directory(self) -> Path:
        return self.directory / "state"

    @property
    def flower_home(self) -> Path:
        return self.directory / "flower"

    @property
    def executor_secret_file(self) -> Path:
        return self.flower_home / "superexec.secret"

    @property
    def flower_config_file(self) -> Path:
        return self.flower_home / "node-config.toml"

    @property
    def root_certificates_file(self) -> Path:
        return self.flower_home / "roots.pem"

    @property
    def lock_file(self) -> Path:
        return self.directory / ".run.lock"

    @property
    def is_running(self) -> bool:
        return is_locked(self.lock_file)

    def build_route(self) -> "Route":
        from ucda.clients.node.connection import Route

        return Route(self.invitation.address, self._root_certificates, self.key, self.settings.proxy)

    @property
    def _root_certificates(self) -> str:
        return self.invitation.authority + self.settings.extra_ca

    def write_flower_config(self, device: str | None = None) -> None:
        """Write the node config and root certificates for ucda's SuperNode or an unmodified Flower one."""
        config = {
            "source": str(self.source_file.absolute()),
            "state": str(self.state_directory.absolute()),
            "coordinator_key": self.invitation.coordinator_key,
            "fingerprint": self.fingerprint,
            "device": device or self.settings.device or "auto",
        }
        write_toml(self.flower_config_file, config)
        write_bytes(self.root_certificates_file, self._root_certificates.encode())

    @property
    def health(self) -> Health:
        try:
            return Health(**json.loads((self.directory / "health.json").read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):  # `write_health` replaces a damaged file
            return Health()

    def write_health(self, problem: str = "") -> None:
        """Record `problem` in health.json or, if it is empty, that the coordinator has just responded."""
        health = Health(self.health.contact, problem) if problem else Health(time.time())
        with suppress(OSError):  # the node must keep running to report a full disk
            write_json(self.directory / "health.json", vars(health))


def _read_certificates(path: Path) -> str:
    """Read a PEM or DER certificate file, and return its certificates in PEM format."""
    data = path.read_bytes()
    try:
        is_pem = b"-----BEGIN" in data
        certificates = (
            x509.load_pem_x509_certificates(data) if is_pem else [x509.load_der_x509_certificate(data)]
        )
    except ValueError:
        raise UserError(f"{path}: not a certificate in PEM or DER format.") from None
    return "".join(certificate.public_bytes(Encoding.PEM).decode() for certificate in certificates)
