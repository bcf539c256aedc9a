"""Converting a refined copy to a checkpoint like the one that its owner brought."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from ucda.clients.loaders.training_checkpoints import is_training_only
from ucda.clients.source_file import SOURCE_FILE, Source
from ucda.common.atomic_io import create_private_directory, open_atomic, write_bytes
from ucda.common.errors import UserError
from ucda.common.models.checkpoints import (
    drop_unread_metadata,
    extract_state_dict,
    read_checkpoint,
    read_state_dict,
)


def write_refined_checkpoint(source: Source, refined_directory: Path, output_path: Path) -> None:
    """Write a directory if the source's weights are one, and otherwise a file with the original's layout."""
    if output_path.exists():
        raise UserError(f"{output_path}: exists. Give another --out.")
    refined_path = Source.read(refined_directory / SOURCE_FILE).weights_path
    if refined_path.is_dir():
        with create_private_directory(output_path):
            ignore = shutil.ignore_patterns(SOURCE_FILE, "classes.toml")
            shutil.copytree(refined_path, output_path, ignore=ignore, dirs_exist_ok=True)
        return
    original_path = source.weights_path if source.weights_path.is_file() else refined_path
    is_safetensors = original_path.suffix == ".safetensors"
    if is_safetensors != (output_path.suffix == ".safetensors"):
        raise UserError(f"{output_path}: give it the suffix of {original_path.name}, whose format it gets.")
    checkpoint = read_checkpoint(original_path)
    _copy_tensors(read_state_dict(refined_path), extract_state_dict(checkpoint, original_path), source)
    if is_safetensors:
        write_bytes(output_path, safetensors.torch.save(checkpoint))
    else:
        with open_atomic(output_path) as file:
            torch.save(drop_unread_metadata(checkpoint), file)


@torch.no_grad()
def _copy_tensors(refined: Mapping[str, Tensor], original: Mapping[str, Tensor], source: Source) -> None:
    """Overwrite the original's tensors in place, which keeps their names, nesting and dtypes."""
    keys = [key for key in refined if not is_training_only(key) and not key.endswith("num_batches_tracked")]
    prefixes = [key.removesuffix(keys[0]) for key in original if key.endswith(keys[0])]
    prefixes = [
        prefix
        for prefix in prefixes
        if all(
            prefix + key in original and original[prefix + key].shape == refined[key].shape for key in keys
        )
    ]
    if not prefixes:
        raise UserError(f"{source.weights_path}: is no longer the checkpoint that this run refined.")
    declared_prefix = f"{(source.config.model.prefix or '').removesuffix('.')}."
    prefix = declared_prefix if declared_prefix in prefixes else min(prefixes, key=len)
    for key in keys:
        original[prefix + key].copy_(refined[key])
