"""Conversion of third-party checkpoints whose tensors are named, split or concatenated differently."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from ucda.common.models.checkpoints import check_state_dict

RenameRules = Sequence[tuple[str, str]]
"""(pattern, replacement) pairs, applied in order, that convert a module's key to the checkpoint's key.

`{a,b}` in the result expands to two checkpoint keys, each for one half of the tensor.
"""


@dataclass(frozen=True)
class KeyMapping:
    rules: RenameRules
    unused_pattern: str = "$^"
    """Matches the keys of the checkpoint's tensors that its model never reads."""

    def _group_tensors(self, module: nn.Module) -> dict[tuple[str, ...], list[Tensor]]:
        """Map checkpoint keys to module tensors. Both sides of an entry concatenate (dim 0) to one tensor."""
        groups: dict[tuple[str, ...], list[Tensor]] = {}
        for key, tensor in module.state_dict().items():
            for pattern, replacement in self.rules:
                key = re.sub(pattern, replacement, key)
            prefix, *segments = re.split(r"[{,}]", key)  # the alternatives, then the suffix
            keys = tuple(prefix + alternative + segments[-1] for alternative in segments[:-1]) or (key,)
            groups.setdefault(keys, []).append(tensor)
        return groups

    def export_state_dict(self, module: nn.Module) -> dict[str, Tensor]:
        """Return the module's tensors in the checkpoint's layout."""
        state: dict[str, Tensor] = {}
        for keys, tensors in self._group_tensors(module).items():
            concatenated = torch.cat(tensors) if len(tensors) > 1 else tensors[0]
            chunks = concatenated.chunk(len(keys)) if len(keys) > 1 else [concatenated]
            state |= zip(keys, chunks, strict=True)
        return state

    def load_state_dict(self, module: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
        """Load `state` into `module` strictly, except that a linear layer matches a 1×1 convolution."""
        used_state = {
            key: tensor.squeeze() for key, tensor in state.items() if not re.search(self.unused_pattern, key)
        }
        expected_state = {key: tensor.squeeze() for key, tensor in self.export_state_dict(module).items()}
        check_state_dict(expected_state, used_state, path)
        for keys, tensors in self._group_tensors(module).items():
            if keys[0] in used_state:
                values = torch.cat([used_state[key].flatten() for key in keys])
                chunks = values.split([tensor.numel() for tensor in tensors])
                for tensor, chunk in zip(tensors, chunks, strict=True):
                    tensor.copy_(chunk.view(tensor.shape))
