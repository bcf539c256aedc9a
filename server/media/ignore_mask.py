"""The frame region, such as a bonnet or burnt-in text, that is never sent, trained on or scored."""

import hashlib
from functools import lru_cache, partial
from pathlib import Path
from unicodedata import normalize

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_max_pool2d, max_pool2d

from ucda.common.atomic_io import write_bytes
from ucda.common.data.grid import STRIDE, Size
from ucda.common.data.image_files import find_images, index_by_stem
from ucda.common.data.images import compute_file_digest, get_image_size, open_oriented_image
from ucda.common.errors import UserError

_MAX_MASKED_FRACTION = 0.6
_MAX_CACHED_MASKS = 32
_FILL_COLOUR = (124, 116, 104)  # the ImageNet mean, which normalises to zero


class IgnoreMask:
    """A mask read from an image's alpha channel if it has transparency, and otherwise from its brightness."""

    def __init__(self, path: Path, may_be_empty: bool = False) -> None:
        image = open_oriented_image(path)
        alpha = np.asarray(image.convert("RGBA"))[..., 3] if image.has_transparency_data else np.array(255)
        brightness = np.asarray(image if image.mode.startswith("I") else image.convert("RGB"))
        mask_values = alpha if alpha.min() < 128 else brightness.reshape(*get_image_size(image), -1).max(-1)
        # A threshold of half the maximum handles both 0/1 masks and JPEG noise in black areas.
        self.path = path
        self._mask = torch.from_numpy(mask_values > mask_values.max() / 2)
        masked_fraction = float(self._mask.float().mean())
        if masked_fraction > _MAX_MASKED_FRACTION or not (masked_fraction or may_be_empty):
            raise UserError(
                f"{path}: marks {masked_fraction:.0%} of the frame, expected more than 0% and at most "
                f"{_MAX_MASKED_FRACTION:.0%}. Paint the region to ignore in white on black."
            )
        self._masks_by_frame_size: dict[Size, Tensor] = {}

    def get_pixel_mask(self, frame_size: Size) -> Tensor:
        """Return the mask at `frame_size`, (H, W) bool: true for every pixel that overlaps the region."""
        if frame_size not in self._masks_by_frame_size:
            self._masks_by_frame_size[frame_size] = adaptive_max_pool2d(self._mask[None].float(), frame_size)[
                0
            ].bool()
        return self._masks_by_frame_size[frame_size]

    def compute_cell_mask(self, frame_size: Size) -> Tensor:
        """Return the mask on the cell grid, (h, w) bool: true for every cell that overlaps the region."""
        return max_pool2d(self.get_pixel_mask(frame_size)[None].float(), STRIDE, ceil_mode=True)[0].bool()

    def get_mask_for_image(self, image: Image.Image) -> Tensor:
        """Return the pixel mask for `image`. Raise UserError if their aspect ratios differ by over 3%."""
        height, width = self._mask.shape
        if abs(image.width * height / (image.height * width) - 1) > 0.03:
            raise UserError(
                f"is {image.width}×{image.height}, but the ignore mask {self.path} has a different aspect "
                f"ratio ({width}×{height}). Give --ignore-mask a directory with one mask for each camera."
            )
        return self.get_pixel_mask(get_image_size(image))

    def blank_image(self, image: Image.Image) -> Image.Image:
        """Return a copy of `image` with the ignored region filled with the mean colour."""
        blanked_image = image.copy()
        blanked_image.paste(_FILL_COLOUR, mask=Image.fromarray(self.get_mask_for_image(image).numpy()))
        return blanked_image


class IgnoreMasks:
    """One mask for every frame, or a directory with one for each subdirectory, video or image."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_directory = path.is_dir()
        names = find_images(path, skip_output=False) if self._is_directory else []
        self._names_by_key = {_split_path(stem): name for stem, name in index_by_stem(path, names).items()}
        # A fleet's masks do not all fit in memory.
        self._load_mask = lru_cache(_MAX_CACHED_MASKS)(partial(IgnoreMask, may_be_empty=self._is_directory))
        if not self._is_directory:
            self._load_mask(path)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return IgnoreMasks, (self.path,)

    def find_name(self, frame_path: Path | None) -> str | None:
        """Return the name of the mask for the image or video `frame_path`, or None if one mask serves all.

        That mask is named after the file or else its nearest directory, with any of the directories above.
        """
        if not self._is_directory:
            return None
        if frame_path is None:
            raise UserError(
                f"has no path to select a mask in {self.path} by. Give a file, or one mask as ignore_mask."
            )
        path = frame_path.absolute()
        for parts in map(_split_path, (path, path.with_suffix(""), *path.parents)):
            for start in range(len(parts)):
                if name := self._names_by_key.get(parts[start:]):
                    return name.as_posix()
        raise UserError(
            f"has no ignore mask in {self.path}. Add {path.parent.name}.png for its directory or "
            f"{path.stem}.png for this file; an all-black mask ignores nothing."
        )

    def get_mask(self, name: str | None) -> IgnoreMask:
        """`name` is a result of `find_name`."""
        return self._load_mask(self.path / name if name else self.path)

    def find_mask(self, frame_path: Path | None) -> IgnoreMask:
        return self.get_mask(self.find_name(frame_path))

    def compute_digest(self) -> str:
        if not self._is_directory:
            return compute_file_digest(self.path)
        digests = [(key, compute_file_digest(self.path / name)) for key, name in self._names_by_key.items()]
        return hashlib.sha256(repr(digests).encode()).hexdigest()[:16]

    def copy_to(self, destination: Path) -> None:
        for name in self._names_by_key.values() or [Path()]:
            write_bytes(destination / name, (self.path / name).read_bytes())


def _split_path(path: Path) -> tuple[str, ...]:
    return tuple(normalize("NFC", part) for part in path.parts)
