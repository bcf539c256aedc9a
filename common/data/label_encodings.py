"""Mask encodings, which map the values and colours in a data set's masks to classes."""

from pathlib import Path

from PIL import ImageColor
from pydantic import Field

from ucda.common.config import Config, match_choice, read_toml
from ucda.common.data.classes import list_catalog, load_classes
from ucda.common.data.supervision import VOID
from ucda.common.errors import UserError, format_suggestion

Colour = tuple[int, ...]


class Encoding(Config):
    classes: str
    """The class set whose names `ids` uses."""
    ids: dict[str, list[int]] = Field(default_factory=dict)
    """Maps a class to its mask values. The default is the class's index in the class set."""
    void: list[int] = Field(default_factory=lambda: [VOID])
    """The mask values that represent no class."""
    highest: int = -1
    """Every value from 0 to this one that has no class is also void."""
    colours: dict[str, list[str]] = Field(default_factory=dict)
    """Maps a class to its colours in a colour mask, in addition to the class set's colour."""
    void_colours: list[str] = Field(default_factory=list)
    """The colours that represent no class, in addition to black."""
    palette: list[str] = Field(default_factory=list)
    """The publisher's colour for each mask value."""
    red_channel: bool = False
    """Whether the green and blue channels may contain other data than class values."""
    slack: float = 0
    """A mask whose sides differ from its image's by less than this fraction is resized to the image."""
    files: list[str] = Field(default_factory=list)
    """The endings of this encoding's file name stems, for a data set with several masks per image."""
    mistaken_for: str | None = None
    """An encoding whose values are nearly all valid in this one too."""
    other_versions: dict[str, str] = Field(default_factory=dict)
    """Maps the directory name of another release of the data set to that release's encoding."""

    def map_values_to_classes(self) -> dict[int, str | None]:
        """Return the class name of every valid mask value, or None for a void value."""
        values_by_class = self.ids or load_classes(self.classes).map_classes_to_values()
        void_values = dict.fromkeys([*range(self.highest + 1), *self.void])
        return void_values | {value: name for name, values in values_by_class.items() for value in values}

    def map_colours_to_classes(self) -> dict[Colour, set[str | None]]:
        """Return the class names of every valid RGB colour, or {None} for a void colour."""
        classes = load_classes(self.classes)
        class_colours = [*classes.colours.items()]
        class_colours += [(name, colour) for name, colours in self.colours.items() for colour in colours]
        classes_by_colour: dict[Colour, set[str | None]] = {}
        for name, colour in class_colours:
            classes_by_colour.setdefault(ImageColor.getrgb(colour)[:3], set()).add(name)
        classes_by_value = self.map_values_to_classes()
        default_colours = [
            *zip(classes.build_hex_palette(), classes.classes, strict=True),
            *((colour, classes_by_value.get(value)) for value, colour in enumerate(self.palette)),
            *((colour, None) for colour in ["black", *self.void_colours]),
        ]
        for colour, class_name in default_colours:
            classes_by_colour.setdefault(ImageColor.getrgb(colour)[:3], {class_name})
        return classes_by_colour


def split_encoding_name(name: str) -> tuple[str, str | None]:
    """Split "camvid11:stored" into the encoding's name and the masks' orientation, which is optional."""
    base_name, _, orientation = name.rpartition(":")
    return (base_name, orientation) if base_name and orientation in ("upright", "stored") else (name, None)


def load_encoding(name: str) -> Encoding:
    """Load a catalogue encoding, or create the encoding of a class set or class file."""
    name, _ = split_encoding_name(name)
    encoding_paths = list_catalog("encodings")
    class_set_paths = list_catalog("classes")
    if not Path(name).is_file():
        name = match_choice(name, [*encoding_paths, *class_set_paths])
    if name in encoding_paths:
        table = read_toml(encoding_paths[name])
        base_table = load_encoding(table.pop("like")).model_dump() if "like" in table else {}
        return Encoding.parse(base_table | table, name)
    if name in class_set_paths or Path(name).is_file():
        void = load_classes(name).void
        if void is None:
            return Encoding(classes=name)
        return Encoding(
            classes=name,
            void=[value for value in void if isinstance(value, int)],
            void_colours=[colour for colour in void if isinstance(colour, str)],
        )
    raise UserError(
        f"'{name}' is neither a class file nor a mask encoding ({', '.join(encoding_paths)})."
        + format_suggestion(name, encoding_paths)
    )
