"""Reading ground-truth mask files as target class ids."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ucda.common.data.array_ops import encode_run_lengths
from ucda.common.data.classes import ClassSet, list_catalog, load_classes
from ucda.common.data.grid import Size
from ucda.common.data.images import get_orientation, open_oriented_image
from ucda.common.data.label_encodings import Colour, Encoding, load_encoding, split_encoding_name
from ucda.common.data.mask_pixels import BLACK, PixelDecoder
from ucda.common.data.masks import UPRIGHT, convert_colours_to_ids, orient_mask
from ucda.common.data.supervision import VOID
from ucda.common.errors import UserError, format_truncated_list, prefix_errors
from ucda.common.progress import logger

INVALID = -1
_CORRUPTION_HINT = "Was it resized with interpolation, or once saved as JPEG?"
_SUGGESTED_ENCODINGS = (
    *("cityscapes-ids", "cityscapes-train-ids", "camvid11", "synthia", "mapillary", "mapillary-2.0"),
)
_CLASS_TABLE_FILE = "_classes.csv"
_MAX_DECLARED_VALUE_COUNT = 32


@dataclass(frozen=True)
class MaskReader:
    """Converts the mask files of one set, in one encoding, to the ids of a target class set."""

    encoding_name: str
    encoding: Encoding
    encoding_classes: ClassSet
    id_by_value: np.ndarray
    """The target class id, VOID or INVALID for each mask value."""
    ids_by_colour: dict[Colour, set[int]]
    """The target class ids for each mask colour. A colour with several ids is ambiguous."""
    pixel_decoder: PixelDecoder
    follows: str | None = None
    """Whether an untagged mask follows its image's "stored" or "upright" pixels, if that is declared."""
    mask_paths: Sequence[Path] = field(default=(), repr=False)
    """All masks of the set, which can settle what one mask leaves open."""

    @classmethod
    def create(
        cls, encoding_name: str, target_classes: ClassSet, mask_paths: Sequence[Path] = ()
    ) -> "MaskReader":
        encoding_name, follows = split_encoding_name(encoding_name)
        encoding = load_encoding(encoding_name)
        encoding_classes = load_classes(encoding.classes)

        def find_target_id(class_name: str | None) -> int:
            members = encoding_classes.list_members(class_name) if class_name else ()
            class_ids = {class_id for member in members for class_id in target_classes.find_ids(member)}
            if len(class_ids) > 1:
                names = [target_classes.classes[class_id] for class_id in sorted(class_ids)]
                raise UserError(
                    f"Masks in '{encoding_name}' do not distinguish {format_truncated_list(names)}. "
                    f"Use --classes {encoding.classes}."
                )
            return class_ids.pop() if class_ids else VOID

        id_by_value = np.full(2**16, INVALID, np.int16)
        for value, class_name in encoding.map_values_to_classes().items():
            id_by_value[value] = find_target_id(class_name)
        ids_by_colour = {
            colour: set(map(find_target_id, class_names))
            for colour, class_names in encoding.map_colours_to_classes().items()
        }
        unmatched_names = [name for name in encoding_classes.classes if find_target_id(name) == VOID]
        if unmatched_names and encoding.classes not in list_catalog("classes"):
            logger.warning(
                f"{encoding_name}: void, because no target class matches: "
                f"{format_truncated_list(unmatched_names, 20)}."
            )
        decoder = PixelDecoder(encoding)
        reader = cls(
            encoding_name,
            encoding,
            encoding_classes,
            id_by_value,
            ids_by_colour,
            decoder,
            follows,
            mask_paths,
        )
        for directory in sorted({path.parent for path in mask_paths}):
            reader._check_directory(directory)
        return reader

    def read(self, path: Path, image_size: Size = (0, 0), image_orientation: int = UPRIGHT) -> Tensor:
        """Return the mask's target class ids (H, W) uint8, with VOID for classes outside the target set.

        The other arguments are the upright size and the EXIF orientation of the mask's image.
        """
        image = open_oriented_image(path, low_bytes=True)
        with prefix_errors(path):
            follows = "upright" if get_orientation(image) else self.follows
            return orient_mask(self._convert_mask(path, image), image_size, image_orientation, follows)

    def _convert_mask(self, path: Path, image: Image.Image) -> Tensor:
        if image.format in ("JPEG", "MPO"):
            raise UserError("a JPEG, whose compression changes class ids. Export the masks as PNG.")
        values = self.pixel_decoder.decode_values(image, path)
        if values is None:
            return self._convert_colour_mask(image)
        if values.dtype == bool:
            is_white_one = self.id_by_value[VOID] == INVALID or self._may_hold_class_as_void
            values = values * np.uint8(1 if is_white_one else VOID)
        if values.dtype != np.uint8:
            if (values.astype(np.uint16) != values).any():
                raise UserError(f"contains values that are not integers from 0 to 65,535. {_CORRUPTION_HINT}")
            values = values.astype(np.uint16)
        (run_values,), run_lengths = encode_run_lengths(values)
        pixel_counts = np.bincount(run_values, run_lengths)
        unique_values = pixel_counts.nonzero()[0].tolist()
        if invalid_values := [value for value in unique_values if self.id_by_value[value] == INVALID]:
            if all((grey, grey, grey) in self.ids_by_colour for grey in unique_values):
                return self._convert_colour_mask(image)  # a colour mask with only grey colours
            raise UserError(
                f"{'its palette holds' if image.mode == 'P' else 'contains'} values outside the encoding "
                f"'{self.encoding_name}': {format_truncated_list(invalid_values)}. "
                f"{self._suggest_encoding(unique_values)}"
            )
        self._check_encoding_mismatch(path, pixel_counts)
        if VOID in unique_values and 1 not in unique_values and self._may_hold_class_as_void:
            name = self.encoding_classes.classes[1]
            raise UserError(
                f"a two-class mask whose 255 may be '{name}' or void. "
                f'In {self.encoding_name}, write values = {{ "{name}" = 255 }}, or void = [255].'
            )
        run_ids = self.id_by_value[run_values].astype(np.uint8)
        return torch.from_numpy(run_ids.repeat(run_lengths).reshape(values.shape))

    def _suggest_encoding(self, unique_values: list[int]) -> str:
        hints = [_CORRUPTION_HINT]
        if matching_encodings := [
            name
            for name in _SUGGESTED_ENCODINGS
            if set(unique_values) <= load_encoding(name).map_values_to_classes().keys()
        ]:
            hints = [f"It matches --encoding {' or '.join(matching_encodings)}."]
        if len(unique_values) <= _MAX_DECLARED_VALUE_COUNT:
            hints.append("A class file can declare other values: values = { road = 128 }, void = [254].")
        return " ".join(hints)

    @cached_property
    def _may_hold_class_as_void(self) -> bool:
        """Whether the set has two classes, 0 and 1, declares no void, and has no mask with both 1 and 255."""
        classes = self.encoding_classes
        if list(classes.map_classes_to_values().values()) != [(0,), (1,)] or classes.void is not None:
            return False
        for path in self.mask_paths:
            values = self.pixel_decoder.decode_values(open_oriented_image(path, low_bytes=True), path)
            if values is not None and (values == 1).any() and values.max() == VOID:
                return False
        return True

    @cached_property
    def _void_values(self) -> set[int]:
        return {value for value, name in self.encoding.map_values_to_classes().items() if not name}

    @cached_property
    def _similar_encoding_signature(self) -> tuple[tuple[str, ...], set[int]]:
        """The file name endings and the valid values of the `mistaken_for` encoding."""
        similar_encoding = load_encoding(str(self.encoding.mistaken_for))
        return tuple(similar_encoding.files), set(similar_encoding.map_values_to_classes())

    def _check_directory(self, directory: Path) -> None:
        """Raise UserError if the directory's name or Roboflow's class table contradicts the encoding."""
        for name in directory.absolute().parts[-2:]:
            if other_name := self.encoding.other_versions.get(name):
                raise UserError(f"{directory}: holds the masks of {name}. Write --encoding {other_name}.")
        table_path = directory / _CLASS_TABLE_FILE
        if not table_path.is_file() or self.encoding.classes not in list_catalog("classes"):
            return
        classes_by_value = self.encoding.map_values_to_classes()
        for name, values in load_classes(str(table_path)).map_classes_to_values().items():
            class_names = [
                self.encoding_classes.classes[index] for index in self.encoding_classes.find_ids(name)
            ]
            if class_names and classes_by_value.get(values[0]) not in class_names:
                raise UserError(
                    f"{table_path}: gives {name} the value {values[0]}, unlike the encoding "
                    f"'{self.encoding_name}'. Write --encoding {table_path}."
                )

    def _check_encoding_mismatch(self, path: Path, pixel_counts: np.ndarray) -> None:
        """Raise UserError if a mask with valid values appears to use the `mistaken_for` encoding."""
        if not (similar_name := self.encoding.mistaken_for):
            return
        similar_endings, similar_values = self._similar_encoding_signature
        unique_values = pixel_counts.nonzero()[0].tolist()
        void_values = [value for value in unique_values if value in self._void_values]
        is_mostly_void = len(void_values) > 2 and pixel_counts[void_values].sum() > pixel_counts.sum() / 2
        if path.stem.endswith(similar_endings) or (
            is_mostly_void and similar_values.issuperset(unique_values)
        ):
            raise UserError(
                f"its name or values ({format_truncated_list(unique_values, 8)}) do not match the "
                f"encoding '{self.encoding_name}'. It matches --encoding {similar_name}."
            )

    def _convert_colour_mask(self, image: Image.Image) -> Tensor:
        classes = self.encoding_classes
        first_name = classes.classes[0]
        may_be_black = first_name not in classes.colours and BLACK not in classes.list_void_colours()

        def get_class_id(colour: Colour) -> int:
            class_ids = self.ids_by_colour.get(colour, set())
            if colour == BLACK and class_ids == {VOID} and may_be_black and VOID not in self.id_by_value[:1]:
                raise UserError(
                    f"a colour mask whose black may be '{first_name}', which has no colour, or void. In "
                    f'{self.encoding_name}, write "{first_name}" = "black" under [colours], or void = '
                    '["black"].'
                )
            if len(class_ids) == 1:
                return next(iter(class_ids))
            cause = (
                "maps to several classes."
                if class_ids
                else f"does not define. {self._suggest_colours(colour)}"
            )
            raise UserError(
                f"{'its palette holds' if image.mode == 'P' else 'contains'} the colour {colour}, "
                f"which the encoding '{self.encoding_name}' {cause}"
            )

        return convert_colours_to_ids(image, get_class_id)

    def _suggest_colours(self, colour: Colour) -> str:
        if colour[::-1] in self.ids_by_colour:
            return (
                "It is one with red and blue swapped, as OpenCV writes an RGB array. Save the masks as RGB."
            )
        for name in _SUGGESTED_ENCODINGS:
            if colour in load_encoding(name).map_colours_to_classes():
                return f"It is a colour of --encoding {name}."
        return f"{_CORRUPTION_HINT} If not, give a class file with it under [colours] as --encoding."
