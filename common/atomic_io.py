"""Atomic file writes, which a crash never leaves incomplete, and private directories."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import tomli_w

from ucda.common.errors import UserError


@contextmanager
def open_atomic(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Open a temporary file for writing, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{path.name}.partial")
    try:
        with open(partial_path, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)  # ENOSPC from a write has no filename
        raise
    finally:
        partial_path.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    with open_atomic(path) as file:
        file.write(data)


def write_secret(path: Path, data: bytes) -> None:
    """Atomically write a file that only the current user can read or write."""
    with open_atomic(path, 0o600) as file:
        file.write(data)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2) + "\n").encode())


def write_toml(path: Path, table: Mapping[str, Any], multiline: bool = False) -> None:
    write_bytes(path, tomli_w.dumps(table, multiline_strings=multiline).encode())


def link_file(source: Path, destination: Path) -> None:
    """Copy a file that is never modified in place. Within one file system it takes no further disk."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.unlink(missing_ok=True)
    try:
        destination.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, destination)


def require_empty_directory(directory: Path) -> None:
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise UserError(f"{directory}: is not empty. Give a new or empty directory.")


def ensure_private_directory(directory: Path) -> None:
    """Create `directory` if needed, and remove every permission of its group and of other users."""
    directory.mkdir(0o700, parents=True, exist_ok=True)
    if (mode := directory.stat().st_mode) & 0o077:
        directory.chmod(mode & ~0o077)


@contextmanager
def create_private_directory(directory: Path) -> Iterator[None]:
    """Create a private directory for the block to populate, and empty it if the block raises."""
    require_empty_directory(directory)
    ensure_private_directory(directory)
    try:
        yield
    except BaseException:
        for path in directory.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        raise


def read_versioned_json(path: Path, expected_version: int) -> dict[str, Any]:
    """Read a JSON file that ucda wrote, and check that its `format` key equals `expected_version`."""
    try:
        document = json.loads(path.read_bytes())
        version = document["format"]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path}: damaged, or not written by ucda.") from None
    if version != expected_version:
        raise UserError(
            f"{path}: has format {version}, and this ucda reads format {expected_version}. Upgrade ucda."
        )
    return dict(document)
