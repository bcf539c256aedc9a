"""A ucda network in a third-party checkpoint format."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ucda.common.atomic_io import open_atomic
from ucda.common.errors import UserError
from ucda.common.models.backbone import Backbone
from ucda.common.models.key_mapping import KeyMapping
from ucda.common.models.segmenter import Net

_CHECKPOINT_FILE = "model.pth"


class ThirdPartyNet(Net):
    """A ucda backbone and head that are loaded from, and saved in, a third-party checkpoint format."""

    def __init__(self, backbone: Backbone, head: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images))

    def load_checkpoint(
        self,
        state_dict: Mapping[str, Tensor],
        key_mapping: KeyMapping,
        path: Path,
        build_checkpoint: Callable[[dict[str, Tensor]], Any],
    ) -> None:
        """Load `state_dict`. On saving, `build_checkpoint` nests a state dict in the third-party format."""
        key_mapping.load_state_dict(self, state_dict, path)
        self._key_mapping = key_mapping
        self._build_checkpoint = build_checkpoint
        used_tensors = key_mapping.export_state_dict(self)
        self._original_shapes = {
            name: tensor.shape for name, tensor in state_dict.items() if name in used_tensors
        }
        self._unused_tensors = {
            name: tensor for name, tensor in state_dict.items() if name not in used_tensors
        }

    def save_native(self, output_directory: Path) -> str:
        tensors = self._key_mapping.export_state_dict(self)
        state_dict = {
            name: tensors[name].cpu().reshape(shape).contiguous()
            for name, shape in self._original_shapes.items()
        }
        with open_atomic(output_directory / _CHECKPOINT_FILE) as file:
            torch.save(self._build_checkpoint(state_dict | self._unused_tensors), file)
        return _CHECKPOINT_FILE


def get_head_tensor(state_dict: Mapping[str, Tensor], name: str, path: Path) -> Tensor:
    """Return `state_dict[name]`, or raise UserError if the checkpoint at `path` has no such tensor."""
    if name not in state_dict:
        raise UserError(f"{path}: has no segmentation head ({name}). Use the checkpoint of the full model.")
    return state_dict[name]
