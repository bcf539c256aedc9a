"""Reads and writes the format "CVAT for images 1.1", and reads CVAT's "Segmentation mask 1.1" format."""

import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from math import cos, pi, radians, sin
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement
from xml.parsers.expat import ExpatError

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from ucda.common.data.classes import ClassSet, normalise_name
from ucda.common.data.images import MAX_PIXELS, open_oriented_image
from ucda.common.data.masks import convert_colours_to_ids
from ucda.common.data.supervision import VOID
from ucda.common.errors import UserError, format_suggestion, get_first_line, prefix_errors
from ucda.common.progress import logger
from ucda.server.inputs.cvat_xml import MAX_BYTES, AnnotatedImage, read_annotated_images, require_within_limit

ANNOTATIONS_FILE = "annotations.xml"
_LABEL_MAP_FILE = "labelmap.txt"
_MASK_DIRECTORY = "SegmentationClass"
_MAX_LABEL_MAP_BYTES = 2**20
_UNDRAWN_LABEL = "background"
"""The label that a mask export assigns to every pixel that no shape covers."""
_VOID_LABELS = {"background", "void", "ignore", "ignored", "unlabeled", "unlabelled"}
_FORMAT_HINT = 'Export the task as "CVAT for images 1.1" or "Segmentation mask 1.1".'

Readers = dict[Path, Callable[[], Tensor]]
Entry = Any  # a pathlib.Path or a zipfile.Path


def _get_label_name(class_name: str) -> str:
    """Return the CVAT label of a class.

    A class named "background" is capitalised, so that it is distinct from undrawn pixels and still matches
    its class on import.
    """
    return class_name.capitalize() if class_name == _UNDRAWN_LABEL else class_name


def build_label_list(classes: ClassSet) -> list[dict[str, Any]]:
    """Return the label definitions for the Raw tab of a CVAT task's label editor."""
    return [
        {"name": _get_label_name(name), "color": colour, "type": "any", "attributes": []}
        for name, colour in zip(classes.classes, classes.build_hex_palette(), strict=True)
    ]


def encode_annotations(masks: Iterable[tuple[str, np.ndarray]], classes: ClassSet) -> bytes:
    """Encode (image name, class ids) pairs as annotations.xml, with one RLE mask per class and image."""
    root = Element("annotations")
    SubElement(root, "version").text = "1.1"
    labels = SubElement(SubElement(SubElement(root, "meta"), "task"), "labels")
    for name in classes.classes:
        SubElement(SubElement(labels, "label"), "name").text = _get_label_name(name)
    for image_id, (name, mask) in enumerate(masks):
        image_attributes = {"id": image_id, "name": name, "width": mask.shape[1], "height": mask.shape[0]}
        image = SubElement(root, "image", {key: str(value) for key, value in image_attributes.items()})
        for class_id in np.unique(mask[mask != VOID]):
            shape = {
                "label": _get_label_name(classes.classes[class_id]),
                "source": "auto",
                "occluded": 0,
                "z_order": 0,
            }
            shape |= _encode_rle_attributes(mask == class_id)
            SubElement(image, "mask", {key: str(value) for key, value in shape.items()})
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True)


def _encode_rle_attributes(binary_mask: np.ndarray) -> dict[str, Any]:
    """Return the bounding box of `binary_mask` and its row-major run lengths, starting with a false run."""
    rows, columns = binary_mask.nonzero()
    box = binary_mask[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    change_indices = np.flatnonzero(np.diff(box.ravel(), prepend=False))
    run_lengths = ", ".join(map(str, np.diff([0, *change_indices, box.size])))
    return {
        "rle": run_lengths,
        "left": columns.min(),
        "top": rows.min(),
        "width": box.shape[1],
        "height": len(box),
    }


def _find_index_file(path: Path) -> Entry | None:
    """Return the export's annotations.xml or labelmap.txt, or None if `path` is not an export.

    The zip file, or the directory that it unpacks to, may be one level below `path`.
    """
    if path.suffix.lower() == ".xml":
        return path
    if path.is_file():
        if not zipfile.is_zipfile(path):
            raise UserError(
                f"{path}: neither a directory of masks nor a complete CVAT export. {_FORMAT_HINT}"
            )
        root: Entry = zipfile.Path(path)
    elif path.is_dir():
        root = path
    else:
        return None
    entries = [entry for entry in root.iterdir() if not entry.name.startswith((".", "__MACOSX"))]
    for directory in [root, *(entries if len(entries) == 1 else [])]:
        for name in (ANNOTATIONS_FILE, _LABEL_MAP_FILE):
            if directory.is_dir() and (directory / name).exists():
                return directory / name
    if path.is_file():
        raise UserError(f"{path}: contains neither {ANNOTATIONS_FILE} nor {_LABEL_MAP_FILE}. {_FORMAT_HINT}")
    has_single_zip = [entry.suffix.lower() for entry in entries] == [".zip"]
    return _find_index_file(entries[0]) if has_single_zip else None


def read_export(path: Path, classes: ClassSet) -> Readers | None:
    """Map each frame's name to a function that reads its class ids (H, W), with VOID where undrawn.

    Return None if `path` is not a CVAT export.
    """
    if (index_file := _find_index_file(path)) is None:
        return None
    try:
        create_readers = _create_mask_readers if index_file.name == _LABEL_MAP_FILE else _create_shape_readers
        readers = create_readers(index_file, classes)
    except (ExpatError, zipfile.BadZipFile, zlib.error, ValueError, KeyError, FileNotFoundError) as error:
        raise UserError(
            f"{index_file}: invalid CVAT export ({get_first_line(error)}). {_FORMAT_HINT}"
        ) from None
    if not readers:
        raise UserError(f"{path}: contains no frames. {_FORMAT_HINT}")
    return readers


def _get_class_id(label: str, classes: ClassSet, location: object) -> int:
    """Return the class id of a CVAT label, or VOID if it denotes no class. `location` prefixes errors."""
    if class_ids := classes.find_ids(label):
        return class_ids[0]
    if normalise_name(label) in _VOID_LABELS:
        return VOID
    hint = (
        format_suggestion(label, classes.list_all_names())
        or " Rename it in CVAT, to 'ignore' if no class applies."
    )
    raise UserError(f"{location}: the label '{label}' matches none of the run's classes.{hint}")


def _create_mask_readers(index_file: Entry, classes: ClassSet) -> Readers:
    """Return the readers of a "Segmentation mask 1.1" export, whose labelmap.txt is `index_file`."""
    with prefix_errors(index_file), index_file.open("rb") as file:
        data = file.read(_MAX_LABEL_MAP_BYTES + 1)
        require_within_limit(len(data), _MAX_LABEL_MAP_BYTES, "bytes")
    labels_by_colour: dict[tuple[int, ...], list[str]] = {}
    for line in data.decode("utf-8-sig").splitlines():
        if line.strip() and not line.startswith("#"):
            label, colour, _, _ = line.rsplit(":", 3)
            labels_by_colour.setdefault(tuple(map(int, colour.split(","))), []).append(label)
    drawn_labels = [
        label for labels in labels_by_colour.values() for label in labels if label != _UNDRAWN_LABEL
    ]
    background_ids = classes.find_ids(_UNDRAWN_LABEL)
    if background_ids and background_ids not in map(classes.find_ids, drawn_labels):
        logger.info(
            f"{index_file}: CVAT exports undrawn pixels as '{_UNDRAWN_LABEL}', so they count as unlabelled. "
            'To train on that class, export the task as "CVAT for images 1.1".'
        )

    def read_mask(entry: Entry) -> Tensor:
        def get_colour_class_id(colour: tuple[int, ...]) -> int:
            if colour not in labels_by_colour:
                raise UserError(f"{entry}: contains the colour {colour}, which is not in {_LABEL_MAP_FILE}.")
            class_ids = {
                VOID if label == _UNDRAWN_LABEL else _get_class_id(label, classes, entry)
                for label in labels_by_colour[colour]
            }
            if len(class_ids) > 1:
                names = " and ".join(labels_by_colour[colour])
                raise UserError(f"{index_file}: {names} share one colour. Assign distinct colours in CVAT.")
            return class_ids.pop()

        return convert_colours_to_ids(open_oriented_image(entry), get_colour_class_id)

    def collect_readers(directory: Entry, relative_path: Path) -> Readers:
        readers: Readers = {}
        for entry in directory.iterdir():
            if entry.is_dir():
                readers |= collect_readers(entry, relative_path / entry.name)
            elif entry.name.endswith(".png") and not entry.name.startswith("."):
                readers[relative_path / entry.name] = partial(read_mask, entry)
        return readers

    return collect_readers(index_file.parent / _MASK_DIRECTORY, Path())


def _create_shape_readers(index_file: Entry, classes: ClassSet) -> Readers:
    """Return the readers of a "CVAT for images 1.1" export, whose annotations.xml is `index_file`."""
    with prefix_errors(index_file), index_file.open("rb") as file:
        byte_count = (
            index_file.stat().st_size
            if isinstance(index_file, Path)
            else index_file.root.getinfo(index_file.at).file_size
        )
        require_within_limit(byte_count, MAX_BYTES, "bytes")
        images = read_annotated_images(file)
    name_counts = Counter(image.name for image in images)
    # A project repeats a name for one frame in two tasks, and for two frames in two subsets.
    return {
        Path(
            image.name if name_counts[image.name] == 1 else f"copy {index}/{image.subset}/{image.name}"
        ): partial(_rasterise_shapes, image, classes, index_file)
        for index, image in enumerate(images)
    }


def _rasterise_shapes(image: AnnotatedImage, classes: ClassSet, index_file: Entry) -> Tensor:
    """Draw the shapes of `image` in z-order, and return the class ids (H, W), with VOID where undrawn."""
    location = f"{index_file}, {image.name}"
    try:
        width = int(image.width)
        height = int(image.height)
        if width * height > MAX_PIXELS:
            raise ValueError(f"more than {MAX_PIXELS:,} pixels")
        canvas = Image.new("L", (width, height), VOID)
        shapes = [Element(tag, attributes) for tag, attributes in image.list_shapes()]
        for shape in sorted(shapes, key=lambda shape: int(shape.get("z_order", 0))):
            class_id = _get_class_id(shape.attrib["label"], classes, location)
            if shape.tag == "mask":
                corner = int(shape.attrib["left"]), int(shape.attrib["top"])
                canvas.paste(class_id, corner, _decode_rle_mask(shape))
            else:
                ImageDraw.Draw(canvas).polygon(_compute_vertices(shape), class_id)
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise UserError(f"{location}: invalid CVAT export ({get_first_line(error)}).") from None
    return torch.from_numpy(np.array(canvas))


def _decode_rle_mask(shape: Element) -> Image.Image:
    """Decode a `mask` element's run lengths into a binary image of its bounding box."""
    width = int(shape.attrib["width"])
    height = int(shape.attrib["height"])
    run_lengths = [int(run) for run in shape.attrib["rle"].split(",")]
    if not (min(run_lengths) >= 0 and sum(run_lengths) == width * height <= MAX_PIXELS):
        raise ValueError("a mask whose run lengths do not fill its bounding box")
    return Image.fromarray(
        np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths).reshape(height, width)
    )


def _compute_vertices(shape: Element) -> list[tuple[float, float]]:
    """Return the (x, y) vertices of a polygon, a rotated box, or a rotated ellipse as a 64-gon."""

    def parse_floats(*keys: str) -> list[float]:
        return [float(shape.attrib[key]) for key in keys]

    if shape.tag == "polygon":
        points = (point.split(",") for point in shape.attrib["points"].split(";"))
        return [(float(x), float(y)) for x, y in points]
    if shape.tag == "box":
        left, top, right, bottom = parse_floats("xtl", "ytl", "xbr", "ybr")
        centre_x = (left + right) / 2
        centre_y = (top + bottom) / 2
        radius_x = (right - left) / 2
        radius_y = (bottom - top) / 2
        offsets = [(-radius_x, -radius_y), (radius_x, -radius_y), (radius_x, radius_y), (-radius_x, radius_y)]
    else:
        centre_x, centre_y, radius_x, radius_y = parse_floats("cx", "cy", "rx", "ry")
        offsets = [(radius_x * cos(pi * step / 32), radius_y * sin(pi * step / 32)) for step in range(64)]
    angle = radians(float(shape.get("rotation", 0)))
    return [
        (centre_x + dx * cos(angle) - dy * sin(angle), centre_y + dx * sin(angle) + dy * cos(angle))
        for dx, dy in offsets
    ]
