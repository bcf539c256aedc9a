"""Converts a decoded video frame to the image that a player shows."""

import struct
from typing import Any

import numpy as np
from PIL import Image

from ucda.common.data.images import MAX_PIXELS
from ucda.common.errors import TooLargeError

# The code points of ITU-T H.273 for a colour matrix, a transfer function or primaries.
BT709 = 1
_UNSPECIFIED = 2
_RESERVED = 3
_HDR_TRANSFERS = (16, 18)
_MAX_SD_HEIGHT = 576
_MIN_HD_WIDTH = 1280


def convert_for_display(frame: Any, stream: Any) -> Image.Image:
    """Apply the colour matrix, and the container's cropping, pixel aspect ratio, rotation and mirroring."""
    image = _convert_colours(frame)
    if cropping := stream.codec_context.coded_side_data.get("frame_cropping"):
        top, bottom, left, right = struct.unpack_from("<4I", cropping)
        if left + right < image.width and top + bottom < image.height:
            image = image.crop((left, top, image.width - right, image.height - bottom))
    width = max(1, round(image.width * float(stream.sample_aspect_ratio or 1)))
    if width * image.height > MAX_PIXELS:
        raise TooLargeError(f"is shown at {width}×{image.height}, which is more than {MAX_PIXELS:,} pixels.")
    if width != image.width:
        image = image.resize((width, image.height), Image.Resampling.BICUBIC)
    if side_data := frame.side_data.get("DISPLAYMATRIX"):
        (a, b), (c, d) = np.frombuffer(side_data, np.int32).reshape(3, 3)[:2, :2].tolist()
        if a * d < b * c:  # `rotation` is that of the x axis, which this flip leaves as it is
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return image.rotate(frame.rotation, expand=True)


def _convert_colours(frame: Any) -> Image.Image:
    """Untagged video is BT.709 in HD and otherwise BT.601, as players assume. HDR is mapped to SDR."""
    if frame.colorspace in (_UNSPECIFIED, _RESERVED):
        is_hd = frame.height > _MAX_SD_HEIGHT or frame.width >= _MIN_HD_WIDTH
        frame.colorspace = BT709 if is_hd else _UNSPECIFIED
    if frame.color_trc in _HDR_TRANSFERS:
        return frame.to_image(dst_color_trc=BT709, dst_color_primaries=BT709)
    frame.color_trc = _UNSPECIFIED
    frame.color_primaries = _UNSPECIFIED
    return frame.to_image()
