"""Decoding and encoding users' images."""

import hashlib
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO
from zipfile import BadZipFile

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError
from torch import Tensor

from ucda.common.data.grid import Size, compute_working_size
from ucda.common.data.image_files import is_jpeg
from ucda.common.errors import (
    MalformedError,
    TooLargeError,
    UserError,
    get_first_line,
    prefix_errors,
)
from ucda.common.parallel import prefetch_results
from ucda.common.progress import logger

_FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "PPM"]
MAX_PIXELS = 64_000_000
MIN_SIDE = 16
_ORIENTATION_KEY = "ucda.orientation"
_WIDE_COLOUR_KEY = "ucda.is_wide_colour"
_WIDE_COLOUR_MODE = re.compile(r"RGB[AX]?;16[BLN]")
# The value of white in floats from 0 to 1, and in integers of 8 to 16 bits.
_WHITE_LEVELS = (1, *(2**bit_count - 1 for bit_count in (8, 10, 12, 14, 16)))


def compute_file_digest(path: Path) -> str:
    """Return the first 16 hexadecimal digits of the file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _get_wide_colour_mode(image: ImageFile.ImageFile) -> str | None:
    """Return the raw mode of an undecoded image with 16-bit colour channels, of which Pillow keeps 8."""
    match = _WIDE_COLOUR_MODE.search(str(image.tile[0].args)) if image.tile else None
    return match and match[0]


def _decode_file(
    file: IO[bytes], max_pixels: int, formats: list[str], low_bytes: bool = False
) -> Image.Image:
    try:
        image = Image.open(file, formats=formats)
        if image.width * image.height > max_pixels:
            raise Image.DecompressionBombError
        image.info[_WIDE_COLOUR_KEY] = bool(raw_mode := _get_wide_colour_mode(image))
        if low_bytes and raw_mode:
            swapped_mode = raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")
            image.tile = [
                tile._replace(
                    args=(swapped_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped_mode
                )
                for tile in image.tile
            ]
        image.info[_ORIENTATION_KEY] = image.getexif().get(ExifTags.Base.Orientation)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return image
    except UnidentifiedImageError:
        raise UserError("empty, or not an image. Replace or remove it.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise TooLargeError(f"has more than {max_pixels:,} pixels. Downscale it.") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"unreadable ({get_first_line(error)}). Replace or remove it.") from None


def open_oriented_image(path: Path, low_bytes: bool = False) -> Image.Image:
    """Decode an image file and apply its EXIF orientation.

    Pillow keeps only one byte of each 16-bit colour channel. `low_bytes` selects the low one.
    """
    with prefix_errors(path):
        try:
            with path.open("rb") as file:
                return _decode_file(file, MAX_PIXELS, _FORMATS, low_bytes)
        except (OSError, BadZipFile) as error:
            raise UserError(f"unreadable ({get_first_line(error)}). Replace or remove it.") from None


def get_orientation(image: Image.Image) -> int | None:
    """Return the EXIF orientation (1 to 8) that was applied when `image` was decoded, if it had one."""
    orientation = image.info.get(_ORIENTATION_KEY)
    return orientation if orientation in range(1, 9) else None


def _has_wide_samples(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _decode_samples(decode_file: Callable[[bool], Image.Image]) -> tuple[Image.Image, np.ndarray | None]:
    """Return the image and, if it has more than 8 bits per sample, its samples (H, W) or (H, W, 3)."""
    image = decode_file(False)
    if image.info[_WIDE_COLOUR_KEY]:
        return image, (np.asarray(image).astype(np.uint16) << 8 | np.asarray(decode_file(True)))[..., :3]
    return image, np.asarray(image) if _has_wide_samples(image) else None


def _find_white_level(samples: np.ndarray) -> int:
    """Return the lowest usual white level that holds `samples`. A stuck pixel at 65,535 does not count."""
    maximum = samples.max(initial=0, where=samples < _WHITE_LEVELS[-1])
    levels = _WHITE_LEVELS if samples.dtype.kind == "f" else _WHITE_LEVELS[1:]
    return next(level for level in levels if maximum <= level)


def is_wide_image_file(path: Path) -> bool:
    """Return whether the file's header states more than 8 bits per sample. False if it is unreadable."""
    if not is_jpeg(path):
        with suppress(OSError, Image.DecompressionBombError), Image.open(path, formats=_FORMATS) as image:
            return _has_wide_samples(image) or bool(_get_wide_colour_mode(image))
    return False


def find_white_level(paths: Sequence[Path]) -> int | None:
    """Return one value of white for all files of over 8 bits among `paths`, or None if there is none.

    A 16-bit file does not state how many bits its camera filled, and one frame alone may be a dark one.
    """

    def find_file_level(path: Path) -> int:
        with suppress(UserError):  # the caller reports it, together with the other invalid files
            if is_wide_image_file(path):
                _, samples = _decode_samples(partial(open_oriented_image, path))
                return 0 if samples is None else _find_white_level(samples)
        return 0

    candidates = [path for path in paths if not is_jpeg(path)]
    white_level = max(prefetch_results(find_file_level, candidates), default=0)
    if 1 < white_level < _WHITE_LEVELS[-1]:
        logger.info(
            f"The 16-bit frames hold {white_level.bit_length()}-bit values, so {white_level} is white in all."
        )
    return white_level or None


def _convert_to_rgb(
    image: Image.Image, samples: np.ndarray | None = None, white_level: int | None = None
) -> Image.Image:
    if samples is None and _has_wide_samples(image):  # Pillow would clip them at 255
        samples = np.asarray(image)
    if samples is not None:
        white_level = white_level or _find_white_level(samples)
        scaled = np.rint(samples * 255.0) if white_level == 1 else samples // ((white_level + 1) // 256)
        converted_image = Image.fromarray(np.nan_to_num(scaled).clip(0, 255).astype(np.uint8))
        converted_image.info = image.info
        image = converted_image
    return image if image.mode == "RGB" else image.convert("RGB")


def read_image(path: Path, white_level: int | None = None) -> Image.Image:
    """Decode an image file as upright RGB. `white_level` is the result of `find_white_level` for its set."""
    return _convert_to_rgb(*_decode_samples(partial(open_oriented_image, path)), white_level)


def decode_upload(data: bytes, max_pixels: int) -> Image.Image:
    """Decode an uploaded JPEG, PNG, WebP or BMP as RGB, with its EXIF orientation applied."""

    def decode_data(low_bytes: bool) -> Image.Image:
        return _decode_file(io.BytesIO(data), max_pixels, _FORMATS[:4], low_bytes)

    with prefix_errors("The image"):
        return _convert_to_rgb(*_decode_samples(decode_data))


def get_image_size(image: Image.Image) -> Size:
    return image.height, image.width


def convert_to_tensor(image: Image.Image) -> Tensor:
    """Return an RGB image as a (3, H, W) uint8 tensor."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def convert_to_image(value: object) -> Image.Image:
    """Convert a PIL image, an array or a tensor to the RGB image that `read_image` returns for its file."""
    if isinstance(value, Image.Image):
        image = _convert_to_rgb(ImageOps.exif_transpose(value))
    elif isinstance(value, Tensor):
        tensor = value.detach().cpu()
        image = _convert_array((tensor.float() if tensor.is_floating_point() else tensor).numpy(), True)
    elif isinstance(value, np.ndarray):
        image = _convert_array(value, False)
    else:
        raise UserError(f"got {type(value).__name__}, expected a path, a PIL image, an array or a tensor.")
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise UserError(f"is {image.width}×{image.height}, expected 1 to {MAX_PIXELS:,} pixels.")
    return image


def _convert_array(array: np.ndarray, prefer_channels_first: bool) -> Image.Image:
    """`array` is grey, RGB or RGBA. The preference resolves a shape that fits both layouts."""
    pixels = array[..., None] if array.ndim == 2 else array
    axes = (0, 2) if prefer_channels_first and array.ndim == 3 else (2, 0)
    channel_axes = [axis for axis in axes if pixels.ndim == 3 and pixels.shape[axis] in (1, 3, 4)]
    if not channel_axes or not pixels.size:
        raise UserError(f"has the shape {array.shape}, expected one image of (H, W, 3) or (3, H, W).")
    is_float = pixels.dtype.kind == "f"
    if pixels.dtype.kind not in "fiu" or not 0 <= pixels.min() <= pixels.max() <= (1 if is_float else 255):
        raise UserError(
            f"has the dtype {array.dtype} and values out of range, expected integers from 0 to 255 or floats "
            "from 0 to 1. Do not normalise it: the model does its own preprocessing."
        )
    pixels = np.moveaxis(np.rint(pixels * 255) if is_float else pixels, channel_axes[0], -1).astype(np.uint8)
    return _convert_to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels))


def encode_image(image: Image.Image, longest_side: int) -> bytes:
    """Return the JPEG that is sent to owners: the image at the working size, without metadata."""
    height, width = compute_working_size(get_image_size(image), longest_side)
    if min(height, width) < MIN_SIDE:
        raise UserError(f"{width}×{height} at the working size, under {MIN_SIDE} pixels a side. Remove it.")
    resized_image = image.resize((width, height), Image.Resampling.BILINEAR)
    resized_image.info = {}
    buffer = io.BytesIO()
    resized_image.save(buffer, "JPEG", quality=95, subsampling=0)
    return buffer.getvalue()


def decode_image(data: bytes) -> Tensor:
    """Decode a JPEG from `encode_image` into a (3, H, W) uint8 tensor."""
    with _open_jpeg(io.BytesIO(data)) as image:
        return convert_to_tensor(image)


def read_encoded_size(data: bytes) -> Size:
    with _open_jpeg(io.BytesIO(data)) as image:
        return get_image_size(image)


def read_stored_size(path: Path) -> Size:
    """Return the size of a stored JPEG, reading only its header."""
    with path.open("rb") as file, _open_jpeg(file) as image:
        return get_image_size(image)


@contextmanager
def _open_jpeg(file: io.BufferedIOBase) -> Iterator[Image.Image]:
    """Open a non-progressive RGB JPEG within the size limits. Anything else raises MalformedError."""
    try:
        image = Image.open(file, formats=["JPEG"])  # type: ignore[arg-type]
        if image.mode != "RGB" or min(image.size) < MIN_SIDE or image.width * image.height > MAX_PIXELS:
            raise MalformedError(f"a {image.mode} image of {image.width}×{image.height}")
        if image.info.get("progressive"):  # the scan count is unbounded, and each scan is a full pass
            raise MalformedError("a progressive JPEG")
        yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise MalformedError("an invalid or truncated JPEG image") from error
