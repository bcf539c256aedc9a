"""The owner's append-only audit log of every request, reply and deletion."""

import json
import os
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

AUDIT_FILE = "audit.jsonl"


def append_entry(state_directory: Path, entry: Mapping[str, Any]) -> None:
    """Append `entry` to the audit log as one timestamped JSON line, and sync the file to disk."""
    line = json.dumps({"time": datetime.now(UTC).isoformat(timespec="milliseconds"), **entry}) + "\n"
    state_directory.mkdir(parents=True, exist_ok=True)
    with (state_directory / AUDIT_FILE).open("ab+") as file:
        # A full disk may have truncated the last line.
        if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
            line = "\n" + line
        file.write(line.encode())
        file.flush()
        os.fsync(file.fileno())
