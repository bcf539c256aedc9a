"""Deciding whether a mask's pixels hold values or colours: in its channels, its indices or its palette."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageColor

from ucda.common.data.label_encodings import Colour, Encoding
from ucda.common.errors import UserError

BLACK = (0, 0, 0)
_WHITE = (255, 255, 255)
# Values in the red channel are lower than this, and colours that are meant to be seen are not.
_MAX_RED_VALUE = 63


class PixelDecoder:
    """Decodes the masks of one set. It remembers their palettes, to detect one that was repacked."""

    def __init__(self, encoding: Encoding) -> None:
        self._has_data_beside_red = encoding.red_channel
        self._classes_by_value = encoding.map_values_to_classes()
        self._classes_by_colour = encoding.map_colours_to_classes()
        self._published_palette = dict(enumerate(map(ImageColor.getrgb, encoding.palette)))
        self._first_use_by_index: dict[int, tuple[Colour, Path]] = {}

    def decode_values(self, image: Image.Image, path: Path) -> np.ndarray | None:
        """Return the values (H, W), which are bool for a bilevel image, or None for a colour mask."""
        if image.mode in ("P", "PA"):
            return self._decode_palette_image(image, path)
        pixels = np.asarray(image)
        if image.mode == "1":
            return pixels.view(np.uint8) > 0
        if pixels.ndim == 2:
            return pixels
        return pixels[..., 0] if image.mode == "LA" or self._has_values_in_red(pixels[..., :3]) else None

    def _has_values_in_red(self, colours: np.ndarray) -> bool:
        """Whether `colours` (..., 3) are greys, or values in the red channel alone."""
        if (colours == colours[..., :1]).all():
            return True
        max_red = int(colours[..., 0].max())
        if colours[..., 1:].any():
            return self._has_data_beside_red and max_red <= _MAX_RED_VALUE
        return (max_red, 0, 0) not in self._classes_by_colour and (
            self._has_data_beside_red or max_red <= _MAX_RED_VALUE
        )

    def _decode_palette_image(self, image: Image.Image, path: Path) -> np.ndarray | None:
        """The indices are the values, unless the palette holds the encoding's values or colours."""
        index_image = image.getchannel(0) if image.mode == "PA" else image
        indices = np.asarray(index_image)
        entries = np.array(image.getpalette() or [], np.uint8).reshape(-1, 3)
        palette = np.pad(entries, ((0, 256 - len(entries)), (0, 0)))
        used_indices = np.flatnonzero(index_image.histogram())
        used_colours = {index: tuple(palette[index].tolist()) for index in used_indices.tolist()}
        if len(used_colours) > 1 and set(used_colours.values()) == {BLACK}:  # saved without a palette
            return indices
        # Writers pad a palette with black or with a grey ramp. Any other unused entry tells what it is for.
        colours = set(used_colours.values()) | {
            tuple(colour)
            for index, colour in enumerate(entries.tolist())
            if set(colour) not in ({0}, {index})
        }
        has_values = self._has_values_in_red(np.array(list(colours)))
        values = sorted(colour[0] for colour in colours)
        if colours <= {BLACK, _WHITE} and _WHITE in colours:
            return palette[:, 0][indices] > 0
        if has_values and all(value in self._classes_by_value for value in values):
            return palette[:, 0][indices]
        visible_colours = colours - {BLACK}
        if 2 * len(visible_colours & self._classes_by_colour.keys()) > len(visible_colours):
            return (
                indices if all(map(self._is_own_colour, *zip(*used_colours.items(), strict=True))) else None
            )
        if has_values and not _is_ramp(values):
            return palette[:, 0][indices]
        self._check_stable_indices(used_colours, path)
        return indices

    def _is_own_colour(self, value: int, colour: Colour) -> bool:
        """Whether the encoding shows `value` in `colour`, or has no opinion on the colour of a void value."""
        if value not in self._classes_by_value:
            return False
        class_name = self._classes_by_value[value]
        if colour == self._published_palette.get(value):
            return True
        if colour in self._classes_by_colour:
            return class_name in self._classes_by_colour[colour]
        return class_name is None and not self._published_palette

    def _check_stable_indices(self, used_colours: dict[int, Colour], path: Path) -> None:
        for index, colour in used_colours.items():
            first_colour, first_path = self._first_use_by_index.setdefault(index, (colour, path))
            if first_colour != colour:
                raise UserError(
                    f"its palette has the colour {colour} at index {index}, where {first_path.name} has "
                    f"{first_colour}, so the palettes were repacked and the indices are not class ids. "
                    "List the colours under [colours] in a class file, and give that as --encoding."
                )


def _is_ramp(values: list[int]) -> bool:
    """Whether the sorted greys are evenly spaced from black, as in a palette that makes indices visible."""
    return values[0] == 0 and int(np.ptp(np.diff(values))) <= 1
