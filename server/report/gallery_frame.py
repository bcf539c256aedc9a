"""A gallery's frame, with each mask as a small image inside the page."""

import io
from base64 import b64encode
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ucda.common.data.classes import ClassSet
from ucda.common.data.grid import compute_working_size
from ucda.common.data.supervision import VOID
from ucda.server.media.visualisation import colourise_mask

TRUTH_LAYER_TITLE = "True mask"
_PHOTO_SIDE = 576


@dataclass(frozen=True)
class GalleryFrame:
    caption: str
    photo_url: str
    layer_urls: dict[str, str]
    """Title → a mask image. Every URL is a data URL."""


def _encode_data_url(image: Image.Image, image_format: str, **options: Any) -> str:
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return f"data:image/{image_format};base64,{b64encode(buffer.getvalue()).decode()}"


def encode_photo(image: Image.Image) -> str:
    return _encode_data_url(image.resize(compute_working_size(image.size, _PHOTO_SIDE)), "jpeg", quality=75)


def encode_layer(class_ids: Tensor, classes: ClassSet, longest_side: int = _PHOTO_SIDE) -> str:
    image = colourise_mask(class_ids.to("cpu", torch.uint8), classes)
    size = compute_working_size(image.size, longest_side)
    return _encode_data_url(image.resize(size, Image.Resampling.NEAREST), "png", transparency=VOID)
