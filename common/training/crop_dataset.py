"""Training batches, streamed from stores. A batch depends only on (seed, step)."""

from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from math import ceil, log

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ucda.common.data.grid import STRIDE, TOKEN_PIXELS, Size, scale_size
from ucda.common.data.images import read_stored_size
from ucda.common.data.supervision import Supervision
from ucda.common.models.device import Device
from ucda.common.store import Store
from ucda.common.training.feature_windows import FeatureSource, FeatureWindow, FeatureWindowReader
from ucda.common.training.frame_reader import FrameReader
from ucda.common.training.rare_classes import ClassIndex
from ucda.common.training.trainer import TrainingConfig


@dataclass(frozen=True)
class Batch:
    images: Tensor
    """The crops, (B, 3, H, W) uint8."""
    frame_size: Size
    """The approximate size of the frames that the crops come from."""
    target: Supervision
    """The supervision of the crops, (B, H/4, W/4). It stays on the CPU, where its shapes are known."""
    features: Sequence[Tensor] = ()
    """A frozen backbone's feature maps, each (B, channels, H/8, W/8). `move_batch` reads them."""
    feature_windows: Sequence[FeatureWindow] = ()


class CropDataset(Dataset[Batch]):
    """Random crops of the frames at `scale`, aligned to the grid and flipped with probability 0.5.

    With `features`, frames are rescaled to the student's input size, and each crop includes its region of the
    feature maps. Cached features cannot reflect a flip or colour jitter, so neither is applied.
    `rare_class_fraction` of the crops contain a cell of a uniformly drawn class.
    """

    def __init__(
        self,
        images: Store,
        supervision: Store,
        class_count: int,
        training: TrainingConfig,
        seed: int,
        scale: float = 1,
        features: FeatureSource | None = None,
        ids: Sequence[int] | None = None,
        rare_class_fraction: float = 0,
    ) -> None:
        self.class_count = class_count
        self.training = training
        self.seed = seed
        self.scale = scale
        self.features = features
        self._window_reader = FeatureWindowReader(features) if features else None
        self.rank = 0
        self.world_size = 1
        self.ids = list(ids or ()) or supervision.list_ids()
        for image_id in self.ids:
            # A missing file raises now, whether or not a crop samples it.
            supervision.get_path(image_id).stat()
        self.frame_sizes = {image_id: read_stored_size(images.get_path(image_id)) for image_id in self.ids}
        self.scaled_sizes = {
            image_id: features.compute_input_size(frame_size) if features else scale_size(frame_size, scale)
            for image_id, frame_size in self.frame_sizes.items()
        }
        self.frames = FrameReader(images, supervision, class_count, self.frame_sizes, self.scaled_sizes)
        self.block_pixels = TOKEN_PIXELS if features else STRIDE  # crops are aligned to blocks of this side
        self.ids_by_size_bucket: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for image_id, frame_size in self.frame_sizes.items():
            self.ids_by_size_bucket[_compute_size_bucket(frame_size)].append(image_id)
        self.rare_class_fraction = rare_class_fraction
        self.class_indices = {
            bucket: ClassIndex(bucket_ids, self.frames.read_class_ids)
            for bucket, bucket_ids in self.ids_by_size_bucket.items()
            if rare_class_fraction
        }

    def select_shard(self, rank: int, world_size: int) -> "CropDataset":
        """Return a view of one rank's crops. The batch size is rounded up to a multiple of `world_size`."""
        shard = copy(self)
        shard.rank = rank
        shard.world_size = world_size
        return shard

    def __getitem__(self, step: int) -> Batch:
        rng = np.random.default_rng([self.seed, step])
        rank_slice = slice(self.rank, None, self.world_size)
        reference_id, image_ids, class_ids = self._sample_images(rng)
        scaled_sizes = [self.scaled_sizes[image_id] for image_id in image_ids]
        crop_blocks = np.min([self.training.crop, *scaled_sizes], axis=0) // self.block_pixels
        # Every rank samples the parameters of the full batch, so that all ranks' RNG streams stay equal.
        crop_parameters = []
        for image_id, class_id in zip(image_ids, class_ids, strict=True):
            start_block = self._sample_start_block(rng, image_id, class_id, crop_blocks)
            flip = not self.features and rng.random() < 0.5
            crop_parameters.append((image_id, start_block, flip))
        crops = [self._read_crop(*parameters, crop_blocks) for parameters in crop_parameters[rank_slice]]
        images, targets, windows = zip(*crops, strict=True)
        pixels = torch.stack(images).permute(0, 3, 1, 2)
        if self.features:
            return Batch(
                pixels, self.scaled_sizes[reference_id], Supervision.stack(targets), feature_windows=windows
            )
        if strength := self.training.jitter:
            factors = rng.uniform(1 - strength, 1 + strength, (len(image_ids), 5, 1, 1))
            pixels = apply_colour_jitter(pixels, factors[rank_slice])
        return Batch(pixels, self.frame_sizes[reference_id], Supervision.stack(targets))

    def move_batch(self, batch: Batch, device: Device) -> Batch:
        features = (
            self._window_reader.read_windows(batch.feature_windows, device) if self._window_reader else ()
        )
        return replace(batch, images=device.move_tensor(batch.images), features=features)

    def _sample_images(self, rng: np.random.Generator) -> tuple[int, list[int], list[int | None]]:
        """Return a reference image for the batch, each crop's image, and the class that it must contain."""
        batch_size = ceil(self.training.batch_size / self.world_size) * self.world_size
        # A batch uses frames of similar size, so that one small frame does not shrink every crop.
        reference_id = self.ids[rng.integers(len(self.ids))]
        bucket = _compute_size_bucket(self.frame_sizes[reference_id])
        bucket_ids = self.ids_by_size_bucket[bucket]
        indices = rng.choice(len(bucket_ids), batch_size, replace=len(bucket_ids) < batch_size)
        image_ids = [bucket_ids[index] for index in indices]
        class_ids: list[int | None] = [None] * batch_size
        if (class_index := self.class_indices.get(bucket)) and len(class_index.class_ids):
            for index in np.flatnonzero(rng.random(batch_size) < self.rare_class_fraction).tolist():
                class_ids[index], image_ids[index] = class_index.sample_image(rng)
        return reference_id, image_ids, class_ids

    def _sample_class_cell(
        self, rng: np.random.Generator, image_id: int, class_id: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (row, column) of a random cell of the class, and the size of the image's grid."""
        class_ids = self.frames.read_class_ids(image_id).numpy()
        cell = np.unravel_index(rng.choice(np.flatnonzero(class_ids == class_id)), class_ids.shape)
        return np.array(cell), np.array(class_ids.shape)

    def _sample_start_block(
        self, rng: np.random.Generator, image_id: int, class_id: int | None, crop_blocks: np.ndarray
    ) -> np.ndarray:
        """Return the (row, column) of a crop's first block. With `class_id`, it contains a cell of it."""
        frame_blocks = np.array(self.scaled_sizes[image_id]) // self.block_pixels
        if not self.rare_class_fraction:
            return rng.integers(frame_blocks - crop_blocks + 1)
        if class_id is None:  # uniform positions would rarely cover the frame's borders
            start_block = rng.integers(-(crop_blocks // 4), frame_blocks - crop_blocks + crop_blocks // 4 + 1)
        else:
            cell, grid_size = self._sample_class_cell(rng, image_id, class_id)
            start_block = cell * frame_blocks // grid_size - rng.integers(crop_blocks)
        return start_block.clip(0, frame_blocks - crop_blocks)

    def _read_crop(
        self, image_id: int, start_block: np.ndarray, flip: bool, crop_blocks: np.ndarray
    ) -> tuple[Tensor, Supervision, FeatureWindow]:
        """Return a crop's pixels (H, W, 3), supervision and window. The arrays are (rows, columns)."""
        frame_size = self.frame_sizes[image_id]
        scaled_size = self.scaled_sizes[image_id]
        top, left = start_block
        bottom, right = start_block + crop_blocks
        rows = slice(self.block_pixels * top, self.block_pixels * bottom)
        columns = slice(self.block_pixels * left, self.block_pixels * right)
        cell_rows = _compute_cell_indices(rows, frame_size[0] / scaled_size[0])
        cell_columns = _compute_cell_indices(columns, frame_size[1] / scaled_size[1])
        cell_indices = cell_rows[:, None] * self.frames.get_grid_size(image_id)[1] + cell_columns
        pixels = self.frames.read_pixels(image_id).permute(1, 2, 0)[rows, columns]
        if flip:
            pixels = pixels.flip(1)
            cell_indices = cell_indices.flip(1)
        return (
            pixels,
            self.frames.read_supervision(image_id, cell_indices),
            FeatureWindow(image_id, slice(top, bottom), slice(left, right)),
        )


def _compute_cell_indices(pixel_slice: slice, inverse_scale: float) -> Tensor:
    """For each cell along one axis of a crop, return the unscaled frame's cell that contains its centre."""
    centres = torch.arange(pixel_slice.start, pixel_slice.stop, STRIDE) + STRIDE / 2
    return (centres * inverse_scale / STRIDE).long()


def apply_colour_jitter(images: Tensor, factors: np.ndarray) -> Tensor:
    """Scale the contrast, brightness and RGB tint of images (B, 3, H, W) uint8 by `factors` (B, 5, 1, 1)."""
    contrast, brightness, tint = torch.from_numpy(factors).float().split([1, 1, 3], 1)
    pixels = images.float()
    mean = pixels.mean((1, 2, 3), keepdim=True)
    pixels = (pixels - mean) * contrast + mean
    pixels = pixels * (brightness * tint**0.3)
    return pixels.clamp(0, 255).to(torch.uint8)


def _compute_size_bucket(frame_size: Size) -> tuple[int, ...]:
    """Return a key that frames share if their sides round to the same powers of 1.2."""
    return tuple(round(log(side, 1.2)) for side in frame_size)
