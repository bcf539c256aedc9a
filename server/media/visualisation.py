"""Renders class-id masks as colour images, overlays, contact sheets and legends."""

from collections.abc import Sequence
from math import ceil

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from ucda.common.data.classes import ClassSet

_PADDING = 8
_LINE_HEIGHT = 22
_FONT_SIZE = 15


def colourise_mask(class_ids: Tensor, classes: ClassSet) -> Image.Image:
    """Return `class_ids` (H, W) as a palette image with the classes' colours."""
    palette_image = Image.fromarray(class_ids.numpy())
    palette_image.putpalette(np.array(classes.build_palette(), np.uint8).tobytes().ljust(768, b"\0"))
    return palette_image


def draw_overlay(
    image: Image.Image, class_ids: Tensor, classes: ClassSet, opacity: float = 0.55
) -> Image.Image:
    return Image.blend(image, colourise_mask(class_ids, classes).convert("RGB"), opacity)


def draw_contact_sheet(
    tiles: Sequence[tuple[str, Sequence[Image.Image]]], columns: int, side: int
) -> Image.Image:
    """Draw `tiles` in a grid that has `columns` columns.

    A tile is a caption above a row of equally sized images, each resized to fit `side` × `side` pixels.
    """
    thumbnail_rows = [[ImageOps.contain(image, (side, side)) for image in images] for _, images in tiles]
    tile_width = len(thumbnail_rows[0]) * side + _PADDING
    tile_height = max(thumbnails[0].height for thumbnails in thumbnail_rows) + _LINE_HEIGHT + _PADDING
    canvas_width = min(columns, len(tiles)) * tile_width + _PADDING
    canvas_height = ceil(len(tiles) / columns) * tile_height + _PADDING
    canvas = Image.new("RGB", (canvas_width, canvas_height), "white")
    draw = ImageDraw.Draw(canvas)
    for tile_index, ((caption, _), thumbnails) in enumerate(zip(tiles, thumbnail_rows, strict=True)):
        left = _PADDING + tile_index % columns * tile_width
        top = _PADDING + tile_index // columns * tile_height
        text = " ".join(caption.split())
        draw.text(
            (left, top),
            text if len(text) < 64 else f"{text[:20]}...{text[-40:]}",
            "black",
            font_size=_FONT_SIZE,
        )
        for image_index, thumbnail in enumerate(thumbnails):
            canvas.paste(thumbnail, (left + image_index * thumbnail.width, top + _LINE_HEIGHT))
    return canvas


def draw_legend(classes: ClassSet, class_ids: Sequence[int], width: int) -> Image.Image:
    """Draw the colour and name of each of `class_ids`, wrapped to `width` pixels."""
    font = ImageFont.load_default(_FONT_SIZE)
    palette = classes.build_palette()
    canvas = Image.new("RGB", (width, _LINE_HEIGHT * len(class_ids) + _LINE_HEIGHT), "white")
    draw = ImageDraw.Draw(canvas)
    left = _PADDING
    top = 0
    for class_id in class_ids:
        name = " ".join(classes.classes[class_id].split())
        entry_width = round(font.getlength(name)) + _LINE_HEIGHT + 2 * _PADDING
        if left + entry_width > width:
            left = _PADDING
            top += _LINE_HEIGHT
        draw.rectangle((left, top, left + _FONT_SIZE, top + _FONT_SIZE), palette[class_id])
        draw.text((left + _LINE_HEIGHT, top), name, "black", font)
        left += entry_width
    return canvas.crop((0, 0, width, top + _LINE_HEIGHT + _PADDING))


def stack_vertically(upper: Image.Image, lower: Image.Image) -> Image.Image:
    return Image.fromarray(np.concatenate([np.asarray(upper), np.asarray(lower)]))
