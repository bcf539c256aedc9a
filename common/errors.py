"""Exception types, and helpers that format error messages."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from errno import EDQUOT, ENOSPC
from importlib import import_module
from pathlib import PurePath
from typing import Any

from ucda.common.terminal import escape_name, escape_text


class UserError(Exception):
    """The user's input is invalid. The message names the file, the cause and the fix."""


class NotFiniteError(UserError):
    """A model's weights, logits or loss contain NaN or infinity."""


class TooLargeError(UserError):
    """An image exceeds the maximum pixel count."""


class MalformedError(Exception):
    """Received bytes violate the protocol. The message is a noun phrase that describes them."""


@contextmanager
def prefix_errors(path: object) -> Iterator[None]:
    """Prefix `path` to the message of any UserError raised in the block."""
    try:
        yield
    except UserError as error:
        raise type(error)(f"{escape_name(path)}: {error}") from None


def import_optional(module_name: str, extra: str) -> Any:
    """Import an optional dependency, or raise a UserError that names the `extra` to install."""
    try:
        return import_module(module_name)
    except ImportError as error:
        raise UserError(
            f'cannot import {module_name} ({error}). Install ucda with its extra: pip install ".[{extra}]"'
        ) from None


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean '…'?" for the choice closest to `word`, or "" if none is close."""
    choices_by_casefold = {choice.casefold(): choice for choice in choices}
    matches = get_close_matches(word.casefold(), choices_by_casefold, n=1)
    return f" Did you mean '{choices_by_casefold[matches[0]]}'?" if matches else ""


def format_truncated_list(items: Sequence[object], max_count: int = 5, separator: str = ", ") -> str:
    """Join the first `max_count` items, and append the count of the remaining ones."""
    text = separator.join(
        escape_name(item) if isinstance(item, PurePath) else str(item) for item in items[:max_count]
    )
    return text if len(items) <= max_count else f"{text} and {len(items) - max_count} more"


def format_error(error: UserError | OSError) -> str:
    """Return the message to show to the user, with control characters escaped."""
    if isinstance(error, UserError):
        return escape_text(error)
    prefix = f"{escape_name(error.filename)}: " if error.filename else ""
    hint = " Free some disk space, and run the same command again." if error.errno in (ENOSPC, EDQUOT) else ""
    return escape_text(f"{prefix}{error.strerror or error}.{hint}")


def get_first_line(error: BaseException) -> str:
    """Return the first line of the error's message, or its type name if the message is empty."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
