"""Converting what a third-party model returns to one map of class scores."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ucda.common.errors import UserError

Outputs = dict[str, Tensor]

_MAIN_NAMES = ("logits", "out")
_QUERY_NAMES = (
    ("class_queries_logits", "masks_queries_logits"),
    ("pred_logits", "pred_masks"),
    ("logits", "pred_masks"),
)
_AUXILIARY_NAME = re.compile("aux", re.IGNORECASE)
MIN_PROBABILITY = 1e-8


def name_outputs(result: Any) -> Outputs:
    """Return the tensors in a model's result by key or, for a sequence, by index."""
    if not isinstance(result, Mapping):
        result = dict(enumerate(result if isinstance(result, tuple | list) else [result]))
    return {str(name): value for name, value in result.items() if isinstance(value, Tensor)}


def describe_outputs(outputs: Outputs) -> str:
    return ", ".join(f"'{name}' {tuple(tensor.shape)}" for name, tensor in outputs.items()) or "no tensor"


def select_outputs(
    outputs: Outputs, declared_names: Sequence[str], class_count: int | None, main_names_apply: bool
) -> list[str]:
    """Return the name of the main output, or the names of a query model's class logits and masks.

    With `main_names_apply`, an output named "logits" or "out" is the main one, whatever the others are.
    """
    if declared_names:
        if not set(declared_names) <= outputs.keys() or (
            len(declared_names) == 2 and not _is_query_pair(*(outputs[name] for name in declared_names))
        ):
            raise UserError(
                f"`output` is {list(declared_names)}, but the model returns {describe_outputs(outputs)}. "
                "Name one output or, for a query model, its class logits and then its masks."
            )
        return list(declared_names)
    for names in _QUERY_NAMES:
        if set(names) <= outputs.keys():
            return list(names)
    candidates = [name for name in outputs if not _AUXILIARY_NAME.search(name)] or list(outputs)
    pairs = [
        [class_name, mask_name]
        for class_name in candidates
        for mask_name in candidates
        if _is_query_pair(outputs[class_name], outputs[mask_name])
    ]
    if len(pairs) == 1:
        return pairs[0]
    for name in _MAIN_NAMES:
        if main_names_apply and name in outputs:
            return [name]
    maps = [name for name in candidates if outputs[name].ndim > 2] or candidates
    if class_count:
        maps = [name for name in maps if _may_have_channels(outputs[name], class_count)] or maps
    if len(maps) != 1 or pairs:
        raise UserError(
            f"the model returns {len(outputs)} outputs: {describe_outputs(outputs)}. "
            'Name the main one under [model], as output = "NAME".'
        )
    return maps


def _may_have_channels(output: Tensor, class_count: int) -> bool:
    """Two classes may also have one channel."""
    counts = {class_count, 1} if class_count == 2 and output.is_floating_point() else {class_count}
    return output.ndim == 4 and not counts.isdisjoint((output.shape[1], output.shape[3]))


def _is_query_pair(class_logits: Tensor, masks: Tensor) -> bool:
    return (
        (class_logits.ndim, masks.ndim) == (3, 4)
        and class_logits.is_floating_point()
        and class_logits.shape[:2] == masks.shape[:2]
    )


def merge_queries(class_logits: Tensor, mask_logits: Tensor, is_sigmoid: bool) -> Tensor:
    """Return log-scores (B, N, h, w) for class logits (B, Q, ·) and mask logits (B, Q, h, w).

    Under a softmax, the last class is "no object".
    """
    class_logits = class_logits.float()
    class_probabilities = class_logits.sigmoid() if is_sigmoid else class_logits.softmax(-1)[..., :-1]
    scores = torch.einsum("bqc,bqhw->bchw", class_probabilities, mask_logits.float().sigmoid())
    return (scores + MIN_PROBABILITY).log()
