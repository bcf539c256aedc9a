"""The owner registry (the "roster"): one public key file per owner, named by the coordinator."""

from contextlib import suppress
from pathlib import Path

from ucda.common.atomic_io import write_bytes
from ucda.common.errors import UserError, format_suggestion
from ucda.common.protocol import keys
from ucda.common.protocol.messages import OWNER_NAME, OWNER_NAME_RULE


class OwnerRegistry:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def read_keys(self) -> dict[str, keys.PublicKey]:
        """Return the public keys by owner name."""
        paths = [path for path in sorted(self.directory.glob("*.pub")) if OWNER_NAME.fullmatch(path.stem)]
        return {path.stem: keys.read_public_key(path) for path in paths}

    def read_fingerprints(self) -> dict[str, str]:
        """Return the key fingerprints by owner name."""
        return {name: keys.compute_fingerprint(key) for name, key in self.read_keys().items()}

    def add_owner(self, name: str, key: keys.PublicKey) -> None:
        """Register `key` as `name`. Do nothing if exactly this pair is already registered."""
        if not OWNER_NAME.fullmatch(name):
            raise UserError(f"'{name}' cannot be an owner's name: {OWNER_NAME_RULE}")
        for existing_name, existing_key in self.read_keys().items():
            if (existing_name, existing_key) == (name, key):
                return
            if existing_key == key:
                raise UserError(f"This key is already on the roster, as '{existing_name}'.")
            if existing_name.casefold() == name.casefold():
                raise UserError(
                    f"'{existing_name}' is already on the roster with another key. Remove it first."
                )
        write_bytes(self.directory / f"{name}.pub", f"{keys.format_public_key(key)}\n".encode())

    def remove_owner(self, name: str) -> str | None:
        """Delete the owner's key file. Return the key's fingerprint, or None if the file was corrupt."""
        names = [path.stem for path in self.directory.glob("*.pub")]
        if name not in names:
            raise UserError(f"'{name}' is not on the roster.{format_suggestion(name, names)}")
        path = self.directory / f"{name}.pub"
        fingerprint = None
        with suppress(UserError):
            fingerprint = keys.compute_fingerprint(keys.read_public_key(path))
        path.unlink()
        return fingerprint
