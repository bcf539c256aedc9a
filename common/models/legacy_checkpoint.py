"""The checkpoint format from before PyTorch 1.6, which `torch.load` reads only by running the file's code.

The file is five pickles (magic number, version, system, the checkpoint, the storage keys), followed by each
storage as an int64 element count and its bytes.
"""

import codecs
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

_MAGIC_NUMBER = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_STORAGE_DTYPES = {
    "Float": torch.float32,
    "Double": torch.float64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}


def is_legacy_checkpoint(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(32)
    return header.startswith(pickle.PROTO) and _MAGIC_NUMBER in header


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing: it resolves globals from a fixed table and rejects all others."""

    def __init__(self, file: BinaryIO, substitutes: Mapping[str, type], max_storage_bytes: int) -> None:
        super().__init__(file, encoding="latin1")  # Python 2 wrote NumPy's bytes as str
        self.storages: dict[str, Tensor] = {}
        self._remaining_bytes = max_storage_bytes
        self._globals: dict[str, object] = {
            "collections.OrderedDict": OrderedDict,
            "builtins.set": set,
            "_codecs.encode": lambda text, _encoding: codecs.latin_1_encode(text)[0],
            "torch.Size": tuple,
            "torch.device": lambda *_: None,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            **substitutes,
        }
        for name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            self._globals[f"torch._utils.{name}"] = lambda storage, offset, size, stride, *_: (
                storage.as_strided(size, stride, storage.storage_offset() + offset)
            )
        for name, dtype in _STORAGE_DTYPES.items():
            self._globals[f"torch.{name}Storage"] = dtype
            self._globals[f"torch.cuda.{name}Storage"] = dtype

    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if qualified_name not in self._globals:
            raise pickle.UnpicklingError(f"{qualified_name} is not allowed")
        return self._globals[qualified_name]

    def persistent_load(self, persistent_id: Any) -> Tensor:
        if persistent_id[0] != "storage":
            raise pickle.UnpicklingError("a pickled module is not allowed")
        _, dtype, key, _device, element_count, view = persistent_id
        if key not in self.storages:
            self._remaining_bytes -= element_count * dtype.itemsize
            if self._remaining_bytes < 0:
                raise EOFError("its storages are larger than the file")
            self.storages[key] = torch.zeros(element_count, dtype=dtype)
        return self.storages[key].narrow(0, *view[1:]) if view else self.storages[key]


def read_legacy_checkpoint(path: Path, substitutes: Mapping[str, type]) -> Any:
    """Return the checkpoint object. `substitutes` maps additional allowed globals to substitute classes."""
    with path.open("rb") as file:
        unpicklers = [_RestrictedUnpickler(file, substitutes, path.stat().st_size) for _ in range(5)]
        *_, checkpoint, keys = (unpickler.load() for unpickler in unpicklers)
        storages = unpicklers[3].storages
        if sorted(keys) != sorted(storages):
            raise ValueError("its storage keys do not match its tensors")
        for key in keys:
            buffer = storages[key].view(torch.uint8).numpy()
            element_count = int.from_bytes(file.read(8), "little")
            if element_count != len(storages[key]) or file.readinto(buffer) != len(buffer):
                raise EOFError(f"storage {key} is truncated")
    return checkpoint
