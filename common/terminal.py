"""Escaping of terminal control characters in file names and in text from other parties."""

import logging
import re
import traceback
from typing import Any

# C0 and C1 controls except tab and newline, Unicode line separators, and bidirectional overrides.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\udc80-\udcff]")


def escape_text(text: object) -> str:
    """Replace each control character with its \\uXXXX escape. Newlines are preserved."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", str(text))


def escape_name(name: object) -> str:
    """Apply `escape_text` and also escape newlines, for text that must stay on one line."""
    return escape_text(name).replace("\n", "\\n")


def print_text(text: object, end: str = "\n") -> None:
    """Print a command's result to standard output."""
    print(escape_text(text), end=end, flush=True)


class _EscapedLogRecord(logging.LogRecord):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if self.exc_info and self.exc_info[1]:
            self.exc_text = escape_text("".join(traceback.format_exception(self.exc_info[1])).rstrip())

    def getMessage(self) -> str:
        return escape_text(super().getMessage())


def escape_log_records() -> None:
    """Apply `escape_text` to every library's log messages. Call this only from a process's entry point."""
    logging.setLogRecordFactory(_EscapedLogRecord)
