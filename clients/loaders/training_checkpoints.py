"""Taking a model's own tensors out of a checkpoint that a training wrapper saved."""

import re
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from ucda.common.errors import UserError, format_truncated_list
from ucda.common.models.checkpoints import read_state_dict
from ucda.common.progress import logger

TRAINING_ONLY_KEY = re.compile(
    r"(^|[._])(aux[a-z]*\d*|loss(es)?|criterion|metrics?|classification_head)[._]|n_averaged$"
)


def is_training_only(key: str) -> bool:
    """Return whether `key` is named like a tensor of an auxiliary head, a loss or a metric."""
    return bool(TRAINING_ONLY_KEY.search(key))


def list_prefixes(state_dict: Mapping[str, Tensor], anchor_pattern: str) -> list[str]:
    """Return the prefix of each model in `state_dict`. `anchor_pattern` matches a key of the bare model."""
    matches = (re.fullmatch(rf"(|.*?\.)(?:{anchor_pattern})", key) for key in state_dict)
    prefixes = list(dict.fromkeys(match[1] for match in matches if match))
    return [""] if "" in prefixes else [name for name in prefixes if not is_training_only(name)]


def strip_prefix(state_dict: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in state_dict.items() if key.startswith(prefix)}


def unwrap_state_dict(
    state_dict: Mapping[str, Tensor], anchor_pattern: str, declared_prefix: str | None, path: Path
) -> dict[str, Tensor]:
    """Return the model's tensors without the wrapper's prefix, such as Lightning's "model."."""
    prefixes = list_prefixes(state_dict, anchor_pattern)
    if declared_prefix is not None:
        prefix = declared_prefix and f"{declared_prefix.removesuffix('.')}."
        if not (own_tensors := strip_prefix(state_dict, prefix)):
            raise UserError(
                f"{path}: no tensor's name starts with '{prefix}'. It has a model under {prefixes}."
            )
        return own_tensors
    if len(prefixes) > 1:
        raise UserError(
            f"{path}: holds a model under each of {format_truncated_list(prefixes)}. "
            f'Choose one under [model], as prefix = "{prefixes[0]}".'
        )
    prefix = next(iter(prefixes), "")
    other_keys = [key for key in state_dict if not key.startswith(prefix) and not is_training_only(key)]
    if layer_keys := [key for key in other_keys if key.endswith(("weight", "bias"))]:
        raise UserError(
            f"{path}: has layers outside the model under '{prefix}': {format_truncated_list(layer_keys, 2)}. "
            f'If inference does not use them, write prefix = "{prefix}" under [model]; else use the '
            "'python' loader."
        )
    if other_keys:
        logger.warning(
            f"{path}: the training wrapper's {format_truncated_list(other_keys)} are not loaded. "
            "If it normalised the input with them, give that under [preprocessing]."
        )
    return strip_prefix(state_dict, prefix)


def read_model_tensors(path: Path, anchor_pattern: str, declared_prefix: str | None) -> dict[str, Tensor]:
    return unwrap_state_dict(read_state_dict(path), anchor_pattern, declared_prefix, path)


def drop_training_tensors(
    state_dict: Mapping[str, Tensor], expected: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Return `state_dict` without the training-only tensors that `expected` lacks."""
    return {key: tensor for key, tensor in state_dict.items() if key in expected or not is_training_only(key)}
