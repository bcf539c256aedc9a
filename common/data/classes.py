"""Named lists of classes, from the catalogue or a user's file."""

import colorsys
import csv
import re
from collections import Counter
from functools import cache, lru_cache
from pathlib import Path
from typing import Annotated, Self
from unicodedata import category, normalize

from PIL import ImageColor
from pydantic import BeforeValidator, Field, StringConstraints, model_validator

from ucda.common.config import Config, match_choice, read_text, read_toml
from ucda.common.errors import UserError, format_suggestion

_CATALOG_DIRECTORY = Path(__file__).parent / "catalog"
MAX_CLASSES = 255  # class ids are uint8, and 255 is void

ClassName = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"[^\W_]", max_length=200)]
MaskValue = Annotated[int, Field(ge=0, lt=2**16)]
MaskValues = Annotated[
    tuple[MaskValue, ...],
    BeforeValidator(lambda values: values if isinstance(values, list | tuple) else [values]),
]


@lru_cache(4096)
def normalise_name(name: str) -> str:
    """Return a normal form in which 'TrafficLight', 'traffic_light' and 'traffic light' are equal.

    It keeps what changes the meaning: combining marks, comparisons, and separators between digits.
    """
    text = normalize("NFKC", name).casefold()
    text = re.sub(r"(?<=\d),(?=\d)", ".", text)
    return "".join(
        character
        for index, character in enumerate(text)
        if category(character)[0] in "LMN"
        or character in "<>≤≥+"
        or (character in ".-/" and text[:index][-1:].isdigit() and text[index + 1 :][:1].isdigit())
    )


@cache
def _load_synonyms() -> dict[str, str]:
    """Return a mapping from each synonym to its canonical class name, both normalised."""
    table = read_toml(_CATALOG_DIRECTORY / "synonyms.toml")
    return {
        normalise_name(synonym): normalise_name(name)
        for name, synonyms in table.items()
        for synonym in synonyms
    }


def _resolve_synonym(name: str) -> str:
    return _load_synonyms().get(normalise_name(name), normalise_name(name))


class ClassSet(Config):
    classes: tuple[ClassName, ...] = Field(min_length=2, max_length=MAX_CLASSES)
    """The class names, in the order of their ids."""
    merges: dict[str, tuple[ClassName, ...]] = Field(default_factory=dict)
    """Maps a class to the other class names that are merged into it."""
    left_out: tuple[ClassName, ...] = ()
    """Classes that a model may have and this set excludes. A model abstains where it predicts one of them."""
    scored_among: str | None = None
    """A larger class set in which the IoUs are computed. The mean is still over this set's classes."""
    colours: dict[str, str] = Field(default_factory=dict)
    """Maps a class to its colour in visualisations, such as "#804080"."""
    values: dict[str, MaskValues] = Field(default_factory=dict, exclude_if=lambda values: not values)
    """Maps a class to its values in masks, where they differ from its id."""
    void: tuple[MaskValue | str, ...] | None = Field(None, exclude_if=lambda void: void is None)
    """The mask values and colours that represent no class. By default 255 and black do."""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name in [*self.merges, *self.colours, *self.values]:
            if name not in self.classes:
                raise ValueError(f"'{name}' is not in `classes`.{format_suggestion(name, self.classes)}")
        names = self.list_all_names()
        name_counts = Counter(normalise_name(name) for name in names)
        if duplicates := [name for name in names if name_counts[normalise_name(name)] > 1]:
            raise ValueError(f"the class '{duplicates[0]}' is listed twice. Give each class a unique name.")
        self.build_palette()  # raises ValueError for an invalid colour
        self.list_void_colours()
        values = [value for class_values in self.map_classes_to_values().values() for value in class_values]
        if repeated := [
            value for value, count in Counter([*values, *(self.void or ())]).items() if count > 1
        ]:
            raise ValueError(
                f"the mask value {repeated[0]} has two meanings. A class that `values` omits has its index."
            )
        return self

    def map_classes_to_values(self) -> dict[str, tuple[int, ...]]:
        return {name: self.values.get(name, (class_id,)) for class_id, name in enumerate(self.classes)}

    def list_void_colours(self) -> list[tuple[int, ...]]:
        return [ImageColor.getrgb(colour)[:3] for colour in self.void or () if isinstance(colour, str)]

    def __len__(self) -> int:
        return len(self.classes)

    def list_members(self, name: str) -> tuple[str, ...]:
        """Return `name`, followed by the class names that are merged into it."""
        return (name, *self.merges.get(name, ()))

    def list_all_names(self) -> list[str]:
        return [member for name in self.classes for member in self.list_members(name)]

    def find_ids(self, name: str) -> list[int]:
        """Return the ids of the classes that match `name` by spelling or, failing that, by synonym."""
        for normalise in (normalise_name, _resolve_synonym):
            key = normalise(name)
            class_ids = [
                class_id
                for class_id, class_name in enumerate(self.classes)
                if key in map(normalise, self.list_members(class_name))
            ]
            if class_ids:
                return class_ids
        return []

    def is_left_out(self, name: str) -> bool:
        return not self.find_ids(name) and _resolve_synonym(name) in map(_resolve_synonym, self.left_out)

    def build_palette(self) -> list[tuple[int, ...]]:
        """Return each class's RGB colour, generating one where `colours` has none."""
        return [
            ImageColor.getrgb(self.colours[name])[:3] if name in self.colours else _generate_colour(class_id)
            for class_id, name in enumerate(self.classes)
        ]

    def build_hex_palette(self) -> list[str]:
        """Return each class's colour as "#rrggbb"."""
        return [f"#{bytes(colour).hex()}" for colour in self.build_palette()]


def _generate_colour(class_id: int) -> tuple[int, ...]:
    hue = class_id * 0.618034 % 1  # golden-ratio steps keep the hues distinct
    brightness = 1 - 0.2 * (class_id % 3)
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, 0.75, brightness))


def list_catalog(section: str) -> dict[str, Path]:
    """Return the catalogue's files by name, for the section "classes" or "encodings"."""
    return {path.stem: path for path in sorted((_CATALOG_DIRECTORY / section).glob("*.toml"))}


def load_classes(name_or_file: str, relative_to: Path = Path()) -> ClassSet:
    """Load a class set by its catalogue name, or else from a TOML file or Roboflow's _classes.csv."""
    catalog_paths = list_catalog("classes")
    path = catalog_paths.get(name_or_file, relative_to / name_or_file)
    if not path.is_file():
        path = catalog_paths.get(match_choice(name_or_file, catalog_paths), path)
    if not path.is_file():
        raise UserError(
            f"'{name_or_file}' is neither a class file nor a class set ({', '.join(catalog_paths)})."
            + format_suggestion(name_or_file, catalog_paths)
        )
    return _read_class_table(path) if path.suffix.lower() == ".csv" else ClassSet.read(path)


def _read_class_table(path: Path) -> ClassSet:
    """Read the columns "Pixel Value" and "Class"."""
    header, *lines = read_text(path).strip().splitlines() or [""]
    delimiter = max(",;\t", key=header.count)
    column_names = list(map(normalise_name, header.split(delimiter)))
    if not {"pixelvalue", "class"} <= set(column_names):
        raise UserError(f"{path}: starts with {header!r}, expected the header 'Pixel Value, Class'.")
    values_by_class: dict[str, list[int]] = {}
    for row in csv.DictReader(lines, column_names, restval="", delimiter=delimiter, skipinitialspace=True):
        value, name = row["pixelvalue"].strip(), row["class"].strip()
        if value.isdecimal() and name:
            values_by_class.setdefault(name, []).append(int(value))
        elif value or name:
            raise UserError(
                f"{path}: gives the class {name!r} the value {value!r}, expected a name and an integer."
            )
    names = sorted(values_by_class, key=values_by_class.__getitem__)
    return ClassSet.parse({"classes": names, "values": values_by_class}, path)
