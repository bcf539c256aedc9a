"""Synthetic scenes in the directory layouts and label encodings of the public data sets."""

import struct
import zlib

import numpy as np
from PIL import Image

from ucda.common.data.classes import load_classes
from ucda.common.data.labelled_dataset import LabelledDataset
from ucda.demo import synthetic_scenes

CITYSCAPES = load_classes("cityscapes19")
TRAIN_IDS = np.array([CITYSCAPES.find_ids(name)[0] for name in synthetic_scenes.CLASSES], np.uint8)
LABEL_IDS = np.array([7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33], np.uint8)
SYNTHIA_IDS = np.array([3, 4, 2, 21, 5, 7, 15, 9, 6, 16, 1, 10, 17, 8, 18, 19, 20, 12, 11])
VISTAS_IDS = np.array([13, 15, 17, 6, 3, 45, 48, 50, 30, 29, 27, 19, 20, 55, 61, 54, 58, 57, 52], np.uint8)
COLOURS = np.array(CITYSCAPES.build_palette(), np.uint8)


def create_palette_image(indices):
    image = Image.fromarray(indices)
    image.putpalette(bytes(range(255, -1, -1)) * 3)
    return image


def encode_synthia_png(train_ids):
    """Return a PNG with three 16-bit channels: the class ids, the instance ids and zeros."""
    channels = [SYNTHIA_IDS[train_ids], np.full(train_ids.shape, 1234), np.zeros(train_ids.shape)]
    return encode_16_bit_png(np.stack(channels, -1))


def encode_16_bit_png(samples):
    """Return a PNG of `samples` (H, W, 3), which Pillow cannot write."""
    pixels = samples.astype(">u2")
    height, width, _ = samples.shape
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels)),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def build_cityscapes_encoders(stem, colour_suffix):
    """Return file name pattern → encoder, for the four masks of each Cityscapes or ACDC image."""
    return {
        f"{stem}_labelIds.png": lambda ids: LABEL_IDS[ids],
        f"{stem}_labelTrainIds.png": lambda ids: ids,
        f"{stem}_{colour_suffix}.png": lambda ids: COLOURS[ids],
        f"{stem}_instanceIds.png": lambda ids: np.full(ids.shape, 26001, np.uint16),
    }


# Data set → (image directory, image name pattern, label directory, mask name pattern → encoder).
LAYOUTS = {
    "cityscapes": (
        "leftImg8bit/train",
        "ulm/{}_leftImg8bit.png",
        "gtFine/train",
        build_cityscapes_encoders("ulm/{}_gtFine", "color"),
    ),
    "acdc": (
        "rgb_anon/fog/val",
        "GP/{}_rgb_anon.png",
        "gt/fog/val",
        build_cityscapes_encoders("GP/{}_gt", "labelColor"),
    ),
    "bdd100k": ("images/10k/train", "{}.jpg", "labels/sem_seg/masks/train", {"{}.png": lambda ids: ids}),
    "gta5": ("images", "{}.png", "labels", {"{}.png": lambda ids: create_palette_image(LABEL_IDS[ids])}),
    "synscapes": ("img/rgb", "{}.png", "img/class", {"{}.png": lambda ids: LABEL_IDS[ids]}),
    "synthia": ("RGB", "{}.png", "GT/LABELS", {"{}.png": encode_synthia_png}),
    "mapillary": (
        "training/images",
        "{}.jpg",
        "training/labels",
        {"{}.png": lambda ids: create_palette_image(VISTAS_IDS[ids])},
    ),
    "kitti": (
        "training/image_2",
        "{}_10.png",
        "training/semantic_rgb",
        {"{}_10.png": lambda ids: COLOURS[ids]},
    ),
}


def write_image_file(path, content):
    """`content` is an encoded file, an array or a PIL image."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        content.save(path)


def write_dataset(root_directory, name, image_count=2, split="train"):
    """Write `root_directory`/`name` in that data set's layout. Return it, and each image's train ids."""
    image_subdirectory, image_pattern, label_subdirectory, encoders = LAYOUTS[name]
    image_directory = root_directory / name / image_subdirectory.replace("/train", f"/{split}")
    label_directory = root_directory / name / label_subdirectory.replace("/train", f"/{split}")
    true_masks = []
    for index in range(image_count):
        image, scene_mask = synthetic_scenes.generate_street_scene("daylight", np.random.default_rng(index))
        true_masks.append(TRAIN_IDS[scene_mask])
        write_image_file(image_directory / image_pattern.format(index), image)
        for mask_pattern, encode_mask in encoders.items():
            write_image_file(label_directory / mask_pattern.format(index), encode_mask(true_masks[-1]))
    return LabelledDataset(image_directory, label_directory, name), true_masks
