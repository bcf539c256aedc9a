"""Saving checkpoints, and loading them strictly without executing any code in them."""

import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from ucda.common.atomic_io import write_bytes
from ucda.common.errors import NotFiniteError, UserError, format_truncated_list, get_first_line
from ucda.common.models.legacy_checkpoint import is_legacy_checkpoint, read_legacy_checkpoint

_WRAPPER_PREFIXES = re.compile(r"^((module|_orig_mod)\.)+|(?<=\.)_orig_mod\.")
# Globals that training scripts pickle alongside the weights. None of these is imported or called.
_METADATA_GLOBALS = [
    "argparse.Namespace",
    "builtins.getattr",
    "mmengine.logging.history_buffer.HistoryBuffer",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
]


class _Placeholder:
    """An inert replacement for each of `_METADATA_GLOBALS` during unpickling."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_checkpoint(path: Path) -> Any:
    """Deserialise a .safetensors or PyTorch file onto the CPU."""
    if not path.is_file():
        raise UserError(f"{path}: no such weights file. Check the path.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        if is_legacy_checkpoint(path):
            return read_legacy_checkpoint(path, dict.fromkeys(_METADATA_GLOBALS, _Placeholder))
        with torch.serialization.safe_globals([(_Placeholder, name) for name in _METADATA_GLOBALS]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path}: not a checkpoint of plain tensors, and loading anything else could run code. "
            "Save `model.state_dict()` alone."
        ) from None
    except Exception as error:  # a corrupt file raises many exception types
        raise UserError(f"{path}: damaged, or not a checkpoint ({get_first_line(error)[:80]}).") from error


def _is_state_dict(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(tensor, Tensor) for tensor in value.values())


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Return the state dict in a .safetensors or PyTorch file, without any nesting or wrapper prefixes."""
    return extract_state_dict(read_checkpoint(path), path)


def drop_unread_metadata(value: Any) -> Any:
    """Return a checkpoint that can be saved again: None replaces each object that was not unpickled."""
    if _is_state_dict(value):
        return value
    if isinstance(value, Mapping):
        return {key: drop_unread_metadata(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(drop_unread_metadata, value))
    return None if value is _Placeholder or isinstance(value, _Placeholder) else value


def extract_state_dict(checkpoint: Any, path: Path) -> dict[str, Tensor]:
    """The result holds the checkpoint's own tensors, and not copies."""
    for key in ("state_dict", "model_state_dict", "model_state", "model"):
        if isinstance(checkpoint, Mapping) and isinstance(nested := checkpoint.get(key), Mapping):
            checkpoint = nested
    if isinstance(checkpoint, Mapping):
        nested_states = [value for value in checkpoint.values() if _is_state_dict(value) and value]
        checkpoint = nested_states[0] if len(nested_states) == 1 else checkpoint
    states_by_prefix = {"": checkpoint}
    if isinstance(checkpoint, Mapping) and {"feature_extractor", "classifier"} <= checkpoint.keys():
        states_by_prefix = {f"{key}.": checkpoint[key] for key in ("feature_extractor", "classifier")}
    for state in states_by_prefix.values():
        if not _is_state_dict(state):
            raise UserError(
                f"{path}: contains no state dict, at the top level or under 'state_dict' or 'model'."
            )
    return {
        prefix + _WRAPPER_PREFIXES.sub("", str(name)): tensor
        for prefix, state in states_by_prefix.items()
        for name, tensor in state.items()
    }


def check_state_dict(expected: Mapping[str, Tensor], state: Mapping[str, Tensor], path: Path) -> None:
    """Raise UserError unless `state` has the keys and shapes of `expected`, and only finite values."""
    missing_keys = [key for key in expected if key not in state and not key.endswith("num_batches_tracked")]
    unexpected_keys = [key for key in state if key not in expected]
    shape_mismatches = [
        f"{key} is {tuple(tensor.shape)}, expected {tuple(expected[key].shape)}"
        for key, tensor in state.items()
        if key in expected and tensor.shape != expected[key].shape
    ]
    mismatches = {"it lacks": missing_keys, "it has extra": unexpected_keys, "the shape of": shape_mismatches}
    causes = [f"{prefix} {format_truncated_list(items, 2)}" for prefix, items in mismatches.items() if items]
    if causes:
        raise UserError(f"{path}: not a complete checkpoint of this architecture: {'; '.join(causes)}.")
    if non_finite_keys := [key for key, tensor in state.items() if not tensor.isfinite().all()]:
        raise NotFiniteError(
            f"{path}: contains NaN or infinity in {format_truncated_list(non_finite_keys, 2)}. "
            "Use an earlier checkpoint."
        )


def load_state_dict(module: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    check_state_dict(module.state_dict(), state, path)
    module.load_state_dict(dict(state))


def load_weights(module: nn.Module, path: Path) -> None:
    load_state_dict(module, read_state_dict(path), path)


def save_weights(module: nn.Module, path: Path) -> None:
    state = {name: tensor.cpu().contiguous().clone() for name, tensor in module.state_dict().items()}
    write_bytes(path, safetensors.torch.save(state))


def iterate_tensor_bytes(module: nn.Module) -> Iterator[np.ndarray]:
    """Yield the bytes of each tensor in the state dict, independent of its device and memory format."""
    for tensor in module.state_dict().values():
        yield tensor.cpu().flatten().contiguous().view(torch.uint8).numpy()
