"""A second device on the CPU, which raises where a GPU would, and records what would wait for a GPU.

Fake and meta tensors hold no values, and a run's control flow needs them. These tensors are real, and
the mode tracks which storages were moved to the device.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._pytree import tree_map
from torch.utils.weak import WeakIdKeyDictionary

EMULATED_DEVICE = torch.device("cpu", 1)
_READS_VALUES = {
    "item",
    "tolist",
    "cpu",
    "nonzero",
    "unique",
    "bincount",
    "equal",
    "__bool__",
    "__int__",
    "__float__",
}
_MAY_MIX_DEVICES = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "expand_as", "view_as"}


def _is_cpu_name(value):
    return isinstance(value, str) and value == "cpu"


def _list_leaves(value):
    """It runs for every operation, and PyTorch's `tree_leaves` is several times slower."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [leaf for item in value for leaf in _list_leaves(item)]
    return [value]


class EmulatedGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.synchronisations = []
        self._storages = WeakIdKeyDictionary()

    def holds(self, value):
        return isinstance(value, Tensor) and value.untyped_storage() in self._storages

    def _claim(self, result):
        for value in _list_leaves(result):
            if isinstance(value, Tensor):
                self._storages[value.untyped_storage()] = True
        return result

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        name = function.__name__
        leaves = _list_leaves((arguments, options))
        tensors = [value for value in leaves if isinstance(value, Tensor)]
        is_on_device = any(map(self.holds, tensors))
        if name == "__get__" and resolve_name(function) == "torch.Tensor.device.__get__":
            return EMULATED_DEVICE if is_on_device else torch.device("cpu")
        if name == "_parse_to":
            return function(*arguments, **options)
        if name in ("numpy", "__array__") and is_on_device:
            raise TypeError("a tensor on the device cannot be converted to NumPy")
        if is_on_device and name in _READS_VALUES:
            self.synchronisations.append(name)
        devices = [
            torch.device(value) for value in leaves if isinstance(value, torch.device) or _is_cpu_name(value)
        ]
        if devices or name == "cpu":
            return self._move(function, arguments, options, tensors, devices == [EMULATED_DEVICE])
        if name in ("__getitem__", "__setitem__"):
            self._check_indexing(arguments)
        elif (
            is_on_device
            and name not in _MAY_MIX_DEVICES
            and any(t.ndim and not self.holds(t) for t in tensors)
        ):
            raise RuntimeError(f"{name} got tensors on the device and on the CPU")
        result = function(*arguments, **options)
        return self._claim(result) if is_on_device and name != "copy_" else result

    def _check_indexing(self, arguments):
        """CPU indices may select from a tensor on the device, and not the reverse."""
        indexed, indices, *values = arguments
        device_indices = list(filter(self.holds, _list_leaves(indices)))
        if not self.holds(indexed) and (device_indices or any(map(self.holds, values))):
            raise RuntimeError("a CPU tensor was indexed with, or assigned, a tensor on the device")
        self.synchronisations += ["boolean index" for index in device_indices if index.dtype == torch.bool]

    def _move(self, function, arguments, options, tensors, is_to_device):
        def replace_device(value):
            return torch.device("cpu") if isinstance(value, torch.device) else value

        result = function(*tree_map(replace_device, arguments), **tree_map(replace_device, options))
        if not tensors or self.holds(result) == is_to_device:
            return self._claim(result) if is_to_device else result
        return self._claim(result.clone()) if is_to_device else result.clone()
