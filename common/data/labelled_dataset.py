"""Reading a labelled data set's pairs of an image and a mask, and encoding them for training."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ucda.common.data.classes import ClassSet, list_catalog, load_classes
from ucda.common.data.codec import encode_supervision
from ucda.common.data.images import (
    compute_file_digest,
    encode_image,
    find_white_level,
    get_image_size,
    get_orientation,
    read_encoded_size,
    read_image,
)
from ucda.common.data.label_encodings import split_encoding_name
from ucda.common.data.mask_reader import MaskReader
from ucda.common.data.masks import UPRIGHT
from ucda.common.data.pairing import pair_masks
from ucda.common.data.supervision import VOID, Supervision
from ucda.common.errors import UserError, prefix_errors
from ucda.common.parallel import read_files_parallel
from ucda.common.progress import track_progress
from ucda.common.store import Store


def read_pair(
    image_path: Path, mask_path: Path, mask_reader: MaskReader, white_level: int | None = None
) -> tuple[Image.Image, Tensor]:
    """Return the upright RGB image and its target class ids (H, W) uint8."""
    image = read_image(image_path, white_level)
    image_size = get_image_size(image)
    mask = mask_reader.read(mask_path, image_size, get_orientation(image) or UPRIGHT)
    # Some GTA5 masks differ from their image's size by a few pixels.
    if mask.shape != image_size:
        relative_difference = np.abs(np.divide(mask.shape, image_size) - 1).max()
        if relative_difference < mask_reader.encoding.slack:
            resized_mask = Image.fromarray(mask.numpy()).resize(image.size, Image.Resampling.NEAREST)
            mask = torch.from_numpy(np.array(resized_mask))
    if mask.shape != image_size:
        raise UserError(
            f"{mask_path}: is {mask.shape[1]}×{mask.shape[0]}, but its image is "
            f"{image.width}×{image.height}. Each mask must have its image's size."
        )
    return image, mask


def encode_pair(
    image: Image.Image, mask: Tensor, class_count: int, longest_side: int
) -> tuple[bytes, Supervision]:
    """Return the image as a JPEG and the mask (H, W) as supervision, both at the working size."""
    jpeg = encode_image(image, longest_side)
    height, width = read_encoded_size(jpeg)
    resized_mask = Image.fromarray(mask.numpy()).resize((width, height), Image.Resampling.NEAREST)
    return jpeg, Supervision.from_mask(torch.from_numpy(np.array(resized_mask)), class_count)


@dataclass(frozen=True)
class LabelledDataset:
    """An image directory, a mask directory, and the name of the masks' encoding."""

    images: Path
    labels: Path
    encoding: str

    @cached_property
    def pairs(self) -> list[tuple[Path, Path]]:
        return pair_masks(self.images, self.labels, self.encoding)

    def create_pair_reader(self, classes: ClassSet) -> Callable[[Path, Path], tuple[Image.Image, Tensor]]:
        """Return `read_pair` for this set's images and masks."""
        image_paths, mask_paths = zip(*self.pairs, strict=True)
        mask_reader = MaskReader.create(self.encoding, classes, mask_paths)
        return partial(read_pair, mask_reader=mask_reader, white_level=find_white_level(image_paths))

    def compute_digest(self) -> str:
        return self.list_digests()[0]

    def list_digests(self) -> list[str]:
        """Return the content digest, then ucda 0.1.0's digest, which identified a class file by its path."""
        file_digests = read_files_parallel(
            compute_file_digest, [path for pair in self.pairs for path in pair]
        )
        encoding, follows = split_encoding_name(self.encoding)
        if encoding not in list_catalog("encodings") | list_catalog("classes") and Path(encoding).is_file():
            encoding = load_classes(encoding).model_dump_json()
        texts = (f"{identity}{file_digests}" for identity in (encoding + (follows or ""), self.encoding))
        return [hashlib.sha256(text.encode()).hexdigest()[:16] for text in texts]

    def make_all_void_error(self) -> UserError:
        return UserError(
            f"{self.labels}: every pixel is void under the encoding '{self.encoding}'. Check the encoding."
        )


def has_digest(dataset: LabelledDataset | None, stored_digest: str | None) -> bool:
    """Return whether `stored_digest` identifies `dataset`. None matches only None."""
    return stored_digest in dataset.list_digests() if dataset else stored_digest is None


def store_pairs(
    datasets: Sequence[LabelledDataset],
    classes: ClassSet,
    longest_side: int,
    image_store: Store,
    label_store: Store,
) -> Tensor:
    """Encode every image and mask into the stores, and return the cell count of each class, (C,).

    All invalid files are reported in one UserError.
    """
    readers = [dataset.create_pair_reader(classes) for dataset in datasets]
    samples = [
        (reader, *pair) for dataset, reader in zip(datasets, readers, strict=True) for pair in dataset.pairs
    ]

    def store_pair(image_id: int) -> Tensor:
        read_sample, image_path, mask_path = samples[image_id]
        image, mask = read_sample(image_path, mask_path)
        with prefix_errors(image_path):
            jpeg, supervision = encode_pair(image, mask, len(classes), longest_side)
            image_store[image_id] = jpeg
        label_store[image_id] = encode_supervision(supervision)
        advance_progress()
        return supervision.label.flatten().bincount(minlength=VOID + 1)[: len(classes)]

    with track_progress("Reading labelled images", len(samples)) as advance_progress:
        cell_counts = torch.stack(read_files_parallel(store_pair, range(len(samples)))).sum(0)
    if not cell_counts.any():
        raise datasets[0].make_all_void_error()
    return cell_counts
