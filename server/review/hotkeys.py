"""Giving each class a key, from its own name where possible."""

from collections.abc import Callable, Sequence
from string import ascii_lowercase, ascii_uppercase, digits

_KEYS = ascii_lowercase + digits + ascii_uppercase
_CANDIDATE_RULES: Sequence[Callable[[str], str]] = (
    lambda name: name[:1],
    lambda name: "".join(word[0] for word in name.split()),
    lambda name: name,
    lambda _: _KEYS,
)


def assign_hotkeys(class_names: Sequence[str]) -> dict[str, str]:
    """Return class → key. With more than 62 classes, the rest have only their buttons."""
    hotkeys: dict[str, str] = {}
    for list_candidates in _CANDIDATE_RULES:
        for name in class_names:
            free_keys = (key for key in list_candidates(name.lower()) if key in _KEYS)
            if name not in hotkeys and (
                key := next((key for key in free_keys if key not in hotkeys.values()), None)
            ):
                hotkeys[name] = key
    return hotkeys
