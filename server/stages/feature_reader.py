"""A frozen backbone's features for one image: read from the cache, or else computed."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ucda.common.atomic_io import write_bytes
from ucda.common.data.grid import Size, compute_working_size
from ucda.common.data.images import decode_image
from ucda.common.models.checkpoints import iterate_tensor_bytes
from ucda.common.models.segmenter import Segmenter
from ucda.common.models.student import get_student_net
from ucda.common.store import Store
from ucda.server.run.directory import compute_feature_file_name


def compute_backbone_digest(model: Segmenter) -> str:
    """Hash everything that determines an image's features: architecture, weights and preprocessing."""
    backbone = get_student_net(model).backbone
    digest = hashlib.sha256(
        f"{backbone.name}{backbone.tiles}{backbone.token_pixels}{model.preprocessing.model_dump_json()}".encode()
    )
    for tensor_bytes in iterate_tensor_bytes(backbone):
        digest.update(tensor_bytes)
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class FeatureReader:
    """It is pickled for loader workers and for other ranks, so it holds no closure."""

    directory: Path
    images: Store
    longest_side: int
    cached_ids: range
    """The images whose features are written to `directory`."""
    model: Segmenter | None
    """None if every image that will be read is already cached."""
    _paths: dict[int, Path] = field(default_factory=dict, init=False, compare=False)

    def compute_input_size(self, frame_size: Size) -> Size:
        return compute_working_size(frame_size, self.longest_side)

    def get_path(self, image_id: int) -> Path:
        if image_id not in self._paths:  # hashing a large frame costs more than reading a crop's features
            self._paths[image_id] = self.directory / compute_feature_file_name(self.images[image_id])
        return self._paths[image_id]

    def is_cached(self, image_id: int) -> bool:
        """False for a truncated file too: opening checks its length against its header."""
        try:
            with safe_open(self.get_path(image_id), "pt"):
                return True
        except (FileNotFoundError, SafetensorError):
            return False

    def __getitem__(self, image_id: int) -> list[Tensor]:
        """Return the feature levels, each (h, w, channels), on the CPU."""
        path = self.get_path(image_id)
        try:
            return [level for _, level in sorted(safetensors.torch.load_file(path).items())]
        except (FileNotFoundError, SafetensorError):
            if self.model is None:
                raise
        (levels,) = self.compute_levels([decode_image(self.images[image_id])])
        if image_id in self.cached_ids:
            self.write_levels(image_id, levels)
        return levels

    @torch.no_grad()
    def compute_levels(self, images: Sequence[Tensor]) -> list[list[Tensor]]:
        """Return the feature levels of each of `images`, which have equal sizes."""
        assert self.model
        # The head may be in training mode, so only the backbone changes mode.
        get_student_net(self.model).backbone.eval()
        levels = [
            level.permute(0, 2, 3, 1).to(torch.bfloat16).contiguous().cpu()
            for level in self.model.compute_features(torch.stack(list(images)))
        ]
        return list(map(list, zip(*levels, strict=True)))

    def write_levels(self, image_id: int, levels: Sequence[Tensor]) -> None:
        tensors = {str(index): level for index, level in enumerate(levels)}
        write_bytes(self.get_path(image_id), safetensors.torch.save(tensors))

    def read_batch(self, image_id: int) -> list[Tensor]:
        """Return the feature levels as a model takes them, each (1, channels, h, w)."""
        return [level.permute(2, 0, 1)[None] for level in self[image_id]]
