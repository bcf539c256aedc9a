"""Parses CVAT's annotations.xml as a stream, within fixed limits. Only the shapes are kept, compressed."""

import json
import zlib
from dataclasses import dataclass
from typing import IO
from xml.parsers import expat

from ucda.common.errors import UserError

MAX_BYTES = 256 * 2**20
_MAX_TAG_BYTES = 8 * 2**20
_MAX_ELEMENTS = 2_000_000
_MAX_IMAGES = 100_000
_MAX_SHAPES_PER_IMAGE = 50_000
_MAX_DEPTH = 32
_MAX_DISTINCT_NAMES = 1_000
_CHUNK_BYTES = 2**16
_AREA_TAGS = ("mask", "polygon", "box", "ellipse")

Attributes = dict[str, str]


@dataclass(frozen=True)
class AnnotatedImage:
    name: str
    width: str
    height: str
    subset: str
    compressed_shapes: bytes

    def list_shapes(self) -> list[tuple[str, Attributes]]:
        """Return each shape's tag and attributes, in file order."""
        return [tuple(json.loads(line)) for line in zlib.decompress(self.compressed_shapes).splitlines()]


def require_within_limit(count: int, max_count: int, unit: str) -> None:
    if count > max_count:
        raise UserError(f"has more than {max_count:,} {unit}. Export fewer frames or shapes.")


class _ImageCollector:
    """Expat handlers that collect each `image` element with its area shapes."""

    def __init__(self) -> None:
        self.images: list[AnnotatedImage] = []
        self.element_count = 0
        self._depth = 0
        self._image_attributes: Attributes | None = None

    def handle_start_tag(self, tag: str, attributes: Attributes) -> None:
        self.element_count += 1
        self._depth += 1
        require_within_limit(self._depth, _MAX_DEPTH, "levels of nested elements")
        if self._depth == 2 and tag == "track":
            raise ValueError("it contains tracks")
        if self._depth == 2 and tag == "image":
            require_within_limit(len(self.images) + 1, _MAX_IMAGES, "images")
            self._image_attributes = attributes
            self._compressor = zlib.compressobj(1)
            self._chunks: list[bytes] = []
        elif self._depth == 3 and self._image_attributes is not None and tag in _AREA_TAGS:
            require_within_limit(len(self._chunks) + 1, _MAX_SHAPES_PER_IMAGE, "shapes in one image")
            self._chunks.append(self._compressor.compress(f"{json.dumps([tag, attributes])}\n".encode()))

    def handle_end_tag(self, _tag: str) -> None:
        if self._depth == 2 and (image := self._image_attributes) is not None:
            shapes = b"".join(self._chunks) + self._compressor.flush()
            self.images.append(
                AnnotatedImage(
                    image["name"], image["width"], image["height"], image.get("subset", ""), shapes
                )
            )
            self._image_attributes = None
        self._depth -= 1


def _reject_doctype(*_: object) -> None:
    raise ValueError("it has a DOCTYPE")


def read_annotated_images(file: IO[bytes]) -> list[AnnotatedImage]:
    """Parse the annotated images in `file`.

    Raise UserError if a limit is exceeded, and ExpatError, ValueError or KeyError if the file is malformed.
    """
    collector = _ImageCollector()
    interned_names: dict[str, str] = {}
    parser = expat.ParserCreate(intern=interned_names)
    parser.StartElementHandler = collector.handle_start_tag
    parser.EndElementHandler = collector.handle_end_tag
    parser.StartDoctypeDeclHandler = _reject_doctype
    byte_count = 0
    last_element_offset = 0
    while chunk := file.read(_CHUNK_BYTES):
        element_count = collector.element_count
        parser.Parse(chunk)
        byte_count += len(chunk)
        if collector.element_count > element_count:
            last_element_offset = byte_count
        require_within_limit(byte_count, MAX_BYTES, "bytes")
        require_within_limit(byte_count - last_element_offset, _MAX_TAG_BYTES, "bytes in one element")
        require_within_limit(collector.element_count, _MAX_ELEMENTS, "elements")
        require_within_limit(len(interned_names), _MAX_DISTINCT_NAMES, "distinct element and attribute names")
    parser.Parse(b"", True)
    return collector.images
