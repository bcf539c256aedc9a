"""A frozen ViT's features for a set of images, cached on disk."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from math import ceil, prod
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, pad

from ucda.common.data.array_ops import sample_planes
from ucda.common.data.grid import STRIDE, TOKEN_PIXELS, Size, compute_grid_size, compute_working_size
from ucda.common.data.images import decode_image
from ucda.common.models.device import Device, run_in_fitting_batches
from ucda.common.models.segmenter import Segmenter
from ucda.common.models.student import get_student_net
from ucda.common.progress import track_progress
from ucda.common.store import Store
from ucda.server.method.settings import GuideSettings
from ucda.server.run.directory import RunDirectory
from ucda.server.stages.feature_reader import FeatureReader, compute_backbone_digest

_CELLS_PER_TOKEN_SIDE = TOKEN_PIXELS // STRIDE


@dataclass(frozen=True)
class FeatureCacheConfig:
    directory: Path
    longest_side: int
    """The backbone's input is reduced to this."""
    max_bytes: float
    """The disk limit for one set of images."""
    device: Device

    @classmethod
    def create(cls, directory: RunDirectory, guide: GuideSettings, device: Device) -> "FeatureCacheConfig":
        """Split `guide.cache_gb` evenly among the target, the labelled and the source images."""
        inputs = directory.inputs
        set_count = 1 + bool(inputs.masks.list_ids()) + bool(inputs.source_images.list_ids())
        return cls(directory.features, guide.longest_side, guide.cache_gb * 10**9 / set_count, device)


class FeatureCache:
    def __init__(
        self,
        config: FeatureCacheConfig,
        images: Store,
        frame_sizes: Sequence[Size],
        get_model: Callable[[], Segmenter],
    ) -> None:
        """`frame_sizes` has the images to cache, from id 0. `get_model` is called on first use."""
        self.image_ids = range(len(frame_sizes))
        self._config = config
        self._images = images
        self._frame_sizes = frame_sizes
        self._get_model = get_model

    @cached_property
    def _model(self) -> Segmenter:
        return self._get_model().move_to(self._config.device)

    @cached_property
    def reader(self) -> FeatureReader:
        directory = self._config.directory / compute_backbone_digest(self._model)
        return FeatureReader(directory, self._images, self._config.longest_side, self.cached_ids, self._model)

    @cached_property
    def cached_ids(self) -> range:
        """An evenly spaced subset of `image_ids` whose features fit the disk limit."""
        return self.image_ids[:: ceil(self.count_bytes(self.image_ids) / self._config.max_bytes)]

    def count_bytes(self, image_ids: range) -> int:
        token_count = sum(prod(self._get_token_grid_size(image_id)) for image_id in image_ids)
        return torch.bfloat16.itemsize * sum(get_student_net(self._model).backbone.channels) * token_count

    @property
    def use_cached_features(self) -> bool:
        """Whether training reads this cache. If it is incomplete, a GPU runs the backbone on each batch."""
        return self.cached_ids.step == 1 or not self._config.device.is_cuda

    def fill_cache(self) -> None:
        reader = self.reader
        device = self._config.device
        # Identical images share a file, which two threads must not write at once.
        ids_by_path = {
            reader.get_path(image_id): image_id
            for image_id in self.cached_ids
            if not reader.is_cached(image_id)
        }
        if not (missing_ids := list(ids_by_path.values())):
            return
        images = device.map_on_host(lambda image_id: decode_image(self._images[image_id]), missing_ids)
        # On a CPU a batch is no faster, and its rounding would depend on where a run was resumed.
        batches = (
            device.batch_by_size(images, lambda image: image.shape[1:])
            if device.is_cuda
            else ([image] for image in images)
        )
        all_levels = chain.from_iterable(
            run_in_fitting_batches(reader.compute_levels, batch) for batch in batches
        )
        with track_progress("Computing features", len(missing_ids)) as advance:
            for _ in device.map_on_host(
                lambda item: reader.write_levels(*item), zip(missing_ids, all_levels, strict=True)
            ):
                advance()

    def prepare_training_reader(self) -> FeatureReader:
        """Fill the cache. If it holds every image, loader workers need no copy of the model."""
        self.fill_cache()
        return replace(self.reader, model=None) if self.cached_ids.step == 1 else self.reader

    def evict_other_features(self) -> None:
        """Delete every cached file but this cache's own, so that the total stays within the disk limit."""
        directory = self._config.directory
        if not directory.is_symlink():  # a linked cache is shared by several runs
            for path in set(directory.glob("*/*")) - set(map(self.reader.get_path, self.cached_ids)):
                path.unlink()

    def read_tokens(self, image_id: int) -> Tensor:
        """Return the last feature level, (tokens, channels), on the device."""
        return self._config.device.move_tensor(self.reader[image_id][-1]).flatten(0, 1).float()

    def sample_tokens(self, image_id: int, points: Tensor) -> Tensor:
        """Interpolate the last feature level at the pixels `points` (n, 2): (n, channels)."""
        scales = torch.tensor(self._get_input_size(image_id)) / torch.tensor(self._frame_sizes[image_id])
        return sample_planes(
            self.reader[image_id][-1].float().permute(2, 0, 1), points, TOKEN_PIXELS / scales
        )

    def pool_cells_to_tokens(self, image_id: int, cell_values: Tensor) -> Tensor:
        """Average values on the image's grid, (cells, N), under each token: (tokens, N)."""
        image_grid = compute_grid_size(self._frame_sizes[image_id])
        input_grid = compute_grid_size(self._get_input_size(image_id))
        token_rows, token_columns = self._get_token_grid_size(image_id)
        planes = self._config.device.move_tensor(cell_values).view(1, *image_grid, -1).permute(0, 3, 1, 2)
        if input_grid != image_grid:
            planes = interpolate(planes, input_grid, mode="area")
        right_padding = _CELLS_PER_TOKEN_SIDE * token_columns - input_grid[1]
        bottom_padding = _CELLS_PER_TOKEN_SIDE * token_rows - input_grid[0]
        planes = pad(planes, (0, right_padding, 0, bottom_padding), "replicate")
        return avg_pool2d(planes, _CELLS_PER_TOKEN_SIDE)[0].flatten(1).T

    def upsample_tokens_to_cells(self, image_id: int, token_values: Tensor) -> Tensor:
        """Interpolate values (tokens, N) bilinearly onto the image's grid: (cells, N)."""
        image_grid = compute_grid_size(self._frame_sizes[image_id])
        input_grid = compute_grid_size(self._get_input_size(image_id))
        planes = token_values.view(1, *self._get_token_grid_size(image_id), -1).permute(0, 3, 1, 2)
        planes = interpolate(planes, scale_factor=_CELLS_PER_TOKEN_SIDE, mode="bilinear")
        planes = planes[..., : input_grid[0], : input_grid[1]]
        if input_grid != image_grid:
            planes = interpolate(planes, image_grid, mode="bilinear")
        return planes[0].permute(1, 2, 0).flatten(0, 1)

    def _get_input_size(self, image_id: int) -> Size:
        return compute_working_size(self._frame_sizes[image_id], self._config.longest_side)

    def _get_token_grid_size(self, image_id: int) -> Size:
        height, width = self._get_input_size(image_id)
        token_pixels = get_student_net(self._model).backbone.token_pixels
        return ceil(height / token_pixels), ceil(width / token_pixels)
