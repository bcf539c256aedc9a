"""Reading TOML files and validating them against pydantic models."""

import os
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator

from ucda.common.errors import UserError, format_suggestion

# A string or a comment, which stays as it is, or else a space character that TOML does not allow.
_STRING_OR_UNICODE_SPACE = re.compile(
    r"""("{3}[\s\S]*?"{3}|'{3}[\s\S]*?'{3}|"(?:\\.|[^"\\\n])*"|'[^'\n]*'|#.*)|[^\S \t\r\n]|[\u200b\ufeff]"""
)
# TOML reads "models\best.pth" as "models", a backspace and "est.pth". No file name has such a character.
_PATH_SEPARATORS = str.maketrans(
    {"\\": "/", "\b": "/b", "\t": "/t", "\n": "/n", "\f": "/f", "\r": "/r", "\x1b": "/e"}
)


def normalise_path(text: str) -> str:
    """Return a path from a TOML file as its author meant it: with ~ expanded, and / for each backslash."""
    return os.path.expanduser(text.translate(_PATH_SEPARATORS).strip())  # noqa: PTH111 - it keeps "" empty


TypedPath = Annotated[str, AfterValidator(normalise_path)]


def match_choice(value: str, choices: Iterable[Any]) -> Any:
    """Return the choice that differs from `value` only in case and surrounding space, or else `value`."""
    return next((choice for choice in choices if str(choice).casefold() == value.strip().casefold()), value)


def _list_literal_values(annotation: Any) -> list[Any]:
    options = (annotation, *get_args(annotation))
    return [value for option in options if get_origin(option) is Literal for value in get_args(option)]


class Config(BaseModel):
    """An immutable pydantic model that rejects unknown keys, NaN and infinity."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys_and_match_choices(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        fields = {field.alias or name: field for name, field in cls.model_fields.items()}
        for key in values:
            if key not in fields:
                hint = format_suggestion(key, fields) or f" The valid keys are {', '.join(fields)}."
                raise ValueError(f"unknown key '{key}'.{hint}")
        return {
            key: match_choice(value, _list_literal_values(fields[key].annotation))
            if isinstance(value, str)
            else value
            for key, value in values.items()
        }

    @classmethod
    def parse(cls, values: Mapping[str, Any], config_name: object) -> Self:
        """Validate `values`; an error message starts with `config_name`, the name of their file or table."""
        try:
            return cls.model_validate(values)
        except UserError as error:
            raise UserError(f"{config_name}: {error}") from None
        except ValidationError as error:
            first_error = error.errors()[0]
            key = ".".join(str(part) for part in first_error["loc"])
            message = first_error["msg"].removeprefix("Value error, ")
            raise UserError(
                f"{config_name}: {key}: {message}" if key else f"{config_name}: {message}"
            ) from None

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(read_toml(path), path)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"{path}: cannot read this file ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8 text. Give a text file, saved as UTF-8.") from None


def read_toml(path: Path) -> dict[str, Any]:
    text = _STRING_OR_UNICODE_SPACE.sub(lambda match: match[1] or " ", read_text(path))
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        line_number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(line_number[1]) - 1 if line_number else -1]
        raise UserError(f"{path}: not valid TOML: {error}.{_explain_syntax_error(line)}") from None


def _explain_syntax_error(line: str) -> str:
    if "\\" in line:
        return " In a path, write / for \\."
    if character := re.search(r"[\u2010-\u201f\u2212\uff01-\uff5e«»]", line):
        return f" The line has a {unicodedata.name(character[0]).lower()} ({character[0]}). Type it in ASCII."
    if re.search(r"=\s*[^\W\d]", line):
        return ' Put text in quotes, such as "road". Write true and false in lower case.'
    return ""


def merge_tables(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `base` updated with `overrides`, merging nested tables recursively."""
    merged = dict(base)
    for key, value in overrides.items():
        both_tables = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = merge_tables(base[key], value) if both_tables else value
    return merged


def flatten_table(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for every leaf of a nested table."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from flatten_table(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
