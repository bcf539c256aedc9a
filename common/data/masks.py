"""Masks of class ids: storing them, and aligning them with their images."""

import io
from collections.abc import Callable
from typing import IO

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from ucda.common.data.grid import Size
from ucda.common.data.label_encodings import Colour
from ucda.common.errors import UserError

UPRIGHT = 1
"""The EXIF orientation of an image whose stored pixels are upright."""


def encode_mask(mask: Tensor, working_size: Size) -> bytes:
    """Resize a mask (H, W) uint8 to `working_size`, and return the PNG that a run stores."""
    resized_mask = Image.fromarray(mask.numpy()).resize(working_size[::-1], Image.Resampling.NEAREST)
    buffer = io.BytesIO()
    resized_mask.save(buffer, "PNG")
    return buffer.getvalue()


def decode_mask(data: bytes) -> Tensor:
    return torch.from_numpy(np.array(Image.open(io.BytesIO(data))))


def convert_colours_to_ids(image: Image.Image, get_class_id: Callable[[Colour], int]) -> Tensor:
    """Return class ids (H, W) uint8, calling `get_class_id` once for each distinct RGB colour."""
    packed_colours = np.asarray(image.convert("RGBX")).view("<u4")[..., 0] & 0xFFFFFF
    lookup_table = np.zeros(2**24, np.uint8)
    lookup_table[packed_colours] = 1
    for colour in lookup_table.nonzero()[0].tolist():
        lookup_table[colour] = get_class_id(tuple(colour.to_bytes(3, "little")))
    return torch.from_numpy(lookup_table[packed_colours])


def save_upright_mask(mask: Image.Image, file: IO[bytes]) -> None:
    """Write a PNG for the user. Its tag settles its orientation when it is read beside a rotated image."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = UPRIGHT
    mask.save(file, "PNG", compress_level=3, exif=exif)


def orient_mask(mask: Tensor, image_size: Size, image_orientation: int, follows: str | None) -> Tensor:
    """Return `mask` upright. `follows` is "upright" or "stored", or None if only its size can tell which.

    `image_size` is that of the upright image.
    """
    if image_orientation == UPRIGHT or follows == "upright":
        return mask
    mask_image = Image.fromarray(mask.numpy())
    mask_image.getexif()[ExifTags.Base.Orientation] = image_orientation
    rotated_mask = torch.from_numpy(np.array(ImageOps.exif_transpose(mask_image)))
    if follows is None and mask.shape == rotated_mask.shape == image_size:
        raise UserError(
            f"has no EXIF orientation, and its image has orientation {image_orientation}, so it fits "
            "both the stored and the upright pixels. Write --encoding NAME:upright if it was drawn on the "
            "image as viewers show it, or NAME:stored if not."
        )
    return rotated_mask if follows or rotated_mask.shape == image_size else mask
