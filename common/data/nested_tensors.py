"""Moving the tensors inside a nested value."""

from collections.abc import Callable
from dataclasses import is_dataclass, replace
from typing import Any

from torch import Tensor


def map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Apply `function` to each tensor in nested dataclasses and lists."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list):
        return [map_tensors(item, function) for item in value]
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{name: map_tensors(field, function) for name, field in vars(value).items()})
    return value
