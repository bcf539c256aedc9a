"""A run's target set or validation set: its image ids, their grids, and their stored data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from pathlib import Path

import torch
from torch import Tensor

from ucda.common.data import codec
from ucda.common.data.classes import ClassSet
from ucda.common.data.grid import Size, compute_grid_size
from ucda.common.data.images import decode_image
from ucda.common.data.supervision import Supervision
from ucda.common.protocol.generated import federation_pb2 as pb
from ucda.common.store import Store
from ucda.server.media.ignore_mask import IgnoreMask, IgnoreMasks
from ucda.server.run.directory import ImageSetDirectory
from ucda.server.run.manifest import ImageRecord

_SAMPLE_IMAGE_COUNT = 32


@dataclass(frozen=True)
class ImageSet:
    kind: pb.ImageSet
    directory: ImageSetDirectory
    records: Sequence[ImageRecord]
    """Indexed by image id. The target set's also include the images that are not sent."""
    ids: range
    """The ids of the images that are sent to the owners."""
    classes: ClassSet
    ignore_mask_path: Path | None
    is_anonymised: bool = False

    @property
    def images(self) -> Store:
        return self.directory.images

    @property
    def sent_images(self) -> Store:
        """The images as owners get them. A missing anonymised one is never replaced by its original."""
        return self.directory.anonymised_images if self.is_anonymised else self.images

    @property
    def sample_ids(self) -> range:
        """An evenly spaced sample of `ids`, on which the owners are scored."""
        return self.ids[:: ceil(len(self.ids) / _SAMPLE_IMAGE_COUNT)]

    @cached_property
    def ids_by_name(self) -> dict[str, int]:
        return {self.records[image_id].name: image_id for image_id in self.ids}

    @cached_property
    def ignore_masks(self) -> IgnoreMasks | None:
        return IgnoreMasks(self.ignore_mask_path) if self.ignore_mask_path else None

    def get_ignore_mask(self, image_id: int) -> IgnoreMask | None:
        """An earlier run's frame is already blanked, with a mask that this run may not have."""
        record = self.records[image_id]
        return (
            self.ignore_masks.get_mask(record.ignore_mask) if self.ignore_masks and not record.run else None
        )

    def get_grid_size(self, image_id: int) -> Size:
        return compute_grid_size(self.records[image_id].size)

    def list_sizes(self, image_ids: range) -> list[Size]:
        return [self.records[image_id].size for image_id in image_ids]

    def compute_ignored_cells(self, image_id: int) -> Tensor:
        """Return the cells under the ignore mask, (h, w) bool."""
        if ignore_mask := self.get_ignore_mask(image_id):
            return ignore_mask.compute_cell_mask(self.records[image_id].size)
        return torch.zeros(self.get_grid_size(image_id), dtype=torch.bool)

    def read_pixels(self, image_id: int) -> Tensor:
        """Return the image at its working size, (3, H, W) uint8."""
        return decode_image(self.images[image_id])

    def read_supervision(self, store: Store, image_id: int) -> Supervision:
        return codec.decode_supervision(store[image_id], len(self.classes), self.get_grid_size(image_id))

    def decode_logits(self, data: bytes, group_count: int, image_id: int) -> tuple[Tensor, Tensor]:
        """Return an owner's logits (G, h, w) and abstentions (h, w), which include the ignored cells."""
        logits, abstains = codec.decode_logits(data, group_count, self.get_grid_size(image_id))
        return logits, abstains | self.compute_ignored_cells(image_id)
