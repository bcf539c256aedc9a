"""The settings that a user gives.

A run's settings come from five layers, and a later one wins: the recipe, its values for the hardware, the
parent run's overrides, the config file, and the options. This module merges the last two.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from ucda.common.config import merge_tables, normalise_path, read_toml
from ucda.common.errors import UserError


@dataclass(frozen=True)
class Overrides:
    values: dict[str, Any]
    """Nested tables, as in a config file."""
    config_name: str
    """Where the values came from, which starts each error message about them."""


SettingsSource = Mapping[str, Any] | str | os.PathLike[str] | Overrides | None


def read_overrides(source: SettingsSource, **options: Any) -> Overrides:
    """Merge the `options` that are not None over `source`, which is a mapping or a TOML file."""
    if source is None:
        base = Overrides({}, "The options")
    elif isinstance(source, Overrides):
        base = source
    elif isinstance(source, Mapping):
        values = to_jsonable_python(dict(source), fallback=_convert_scalar)
        base = Overrides(_resolve_weights_paths(values, Path()), "settings")
    else:
        path = Path(source)
        base = Overrides(_resolve_weights_paths(read_toml(path), path.parent), str(path))
    given_options = {key: value for key, value in options.items() if value is not None}
    return Overrides(merge_tables(base.values, given_options), base.config_name)


def _convert_scalar(value: Any) -> Any:
    """Convert NumPy and PyTorch values, since the manifest stores the overrides as JSON."""
    if not hasattr(value, "tolist"):
        raise UserError(f"settings: {value!r} is not a number, string, path, list or mapping.")
    return value.tolist()


def _resolve_weights_paths(values: dict[str, Any], base_directory: Path) -> dict[str, Any]:
    for table in ("student", "guide", "model"):
        match values.get(table):
            case {"weights": str(weights)}:
                values[table]["weights"] = str((base_directory / normalise_path(weights)).resolve())
    return values
