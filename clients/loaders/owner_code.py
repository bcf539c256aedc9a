"""Imports an owner's model code in isolation from other sources' code, and records the files it uses."""

import hashlib
import os
import site
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import Any

from ucda.common.data.images import compute_file_digest

# sys.path and sys.modules are process-wide, and with several GPUs the owners run in threads.
_IMPORT_LOCK = threading.RLock()
_thread_state = threading.local()
_LIBRARY_DIRECTORIES = [
    Path(path).resolve() for path in (*site.getsitepackages(), site.getusersitepackages())
]
_LIBRARY_DIRECTORIES.append(Path(os.__file__).resolve().parent)


class OwnerCode:
    """The modules that one `function` imports. They are in `sys.modules` only within `activate_modules`."""

    def __init__(self, directory: Path, module_name: str, function_name: str) -> None:
        self._directory = directory
        self._module_name = module_name
        self._function_name = function_name
        self._search_paths = [str(directory)]
        self._modules: dict[str, ModuleType] = {}
        self._opened_paths: set[Path] = set()
        self._file_digests: dict[Path, str] = {}
        # As on sys.path, a module or a regular package takes precedence over an installed one of its name.
        self._top_level_names = {
            path.stem
            for path in directory.iterdir()
            if path.suffix == ".py" or (path / "__init__.py").exists()
        }
        self._top_level_names |= {path.parent.name for path in directory.glob(f"{self._package_name}/*.py")}

    @property
    def _package_name(self) -> str:
        return self._module_name.partition(".")[0]

    @contextmanager
    def activate_modules(self) -> Iterator[None]:
        """Add this code to `sys.modules` and `sys.path`, and restore both on exit."""
        with _IMPORT_LOCK:
            shadowed_modules = self._pop_modules()
            original_path = list(sys.path)
            original_names = set(sys.modules)
            dont_write_bytecode = sys.dont_write_bytecode
            # Bytecode is validated by size and mtime in seconds, so it can be stale after a quick edit.
            sys.dont_write_bytecode = True
            sys.modules.update(self._modules)
            sys.path[:0] = self._search_paths
            try:
                yield
            finally:
                added_paths = [path for path in sys.path if path not in original_path]
                self._search_paths = list(dict.fromkeys([*self._search_paths, *added_paths]))
                imported_names = sys.modules.keys() - original_names
                self._top_level_names |= set(filter(self._is_owner_module, imported_names))
                self._modules = self._pop_modules()
                sys.modules.update(shadowed_modules)
                sys.path[:] = original_path
                sys.dont_write_bytecode = dont_write_bytecode

    def _pop_modules(self) -> dict[str, ModuleType]:
        names = [name for name in list(sys.modules) if name.partition(".")[0] in self._top_level_names]
        return {name: sys.modules.pop(name) for name in names}

    def _is_owner_module(self, name: str) -> bool:
        """Return whether `name` is a top-level module or namespace package on this code's search paths."""
        if "." in name or not (spec := getattr(sys.modules.get(name), "__spec__", None)):
            return False
        search_directories = {Path(path).resolve() for path in self._search_paths}
        locations = [Path(path) for path in spec.submodule_search_locations or filter(None, [spec.origin])]
        return any(
            path.parent.resolve() in search_directories and not _is_library_file(path) for path in locations
        )

    def call_function(self) -> Any:
        """Import the module, call the function and return its result, recording the files that are read."""
        _install_open_hook()
        with self.activate_modules():
            invalidate_caches()  # not thread-safe, so it needs the import lock
            opened_paths: list[Path] = []
            _thread_state.opened_paths = opened_paths
            try:
                return getattr(import_module(self._module_name), self._function_name)()
            finally:
                del _thread_state.opened_paths
                self._opened_paths |= {path.resolve() for path in opened_paths}

    def compute_digest(self) -> str:
        """Return a digest of the modules' contents and of the files that they read from their directories."""
        if not self._file_digests:  # computed once, so that it describes the code in memory
            self._file_digests = {path: compute_file_digest(path) for path in self._list_files()}
        return hashlib.sha256(str(sorted(self._file_digests.values())).encode()).hexdigest()

    def _list_files(self) -> set[Path]:
        search_directories = [Path(path).resolve() for path in self._search_paths]
        paths = {
            path
            for path in self._opened_paths
            if any(map(path.is_relative_to, search_directories))
            and path.suffix not in (".py", ".pyc")
            and not _is_library_file(path)
        }
        modules = list(self._modules.values())
        installed_package = (
            None if self._package_name in self._modules else sys.modules.get(self._package_name)
        )
        if installed_package:
            modules.append(installed_package)
            paths.update(
                path
                for root in getattr(installed_package, "__path__", ())
                for path in Path(root).rglob("*.py")
            )
        paths.update(Path(path) for module in modules if (path := getattr(module, "__file__", None)))
        return {path for path in paths if path.is_file()}

    def is_current(self) -> bool:
        """Return whether the code loaded successfully and none of its files has changed since."""
        digests = self._file_digests.items()
        return bool(digests) and all(
            path.is_file() and compute_file_digest(path) == digest for path, digest in digests
        )


_code_cache: dict[tuple[Path, str, str], OwnerCode] = {}


def get_owner_code(directory: Path, module_name: str, function_name: str) -> OwnerCode:
    """Return the cached OwnerCode, or a new one if its files have changed.

    Unchanged modules are not executed again, because libraries reject a second registration of a class.
    """
    key = (directory, module_name, function_name)
    with _IMPORT_LOCK:
        if key not in _code_cache or not _code_cache[key].is_current():
            _code_cache[key] = OwnerCode(*key)
        return _code_cache[key]


def _is_library_file(path: Path) -> bool:
    return any(map(path.resolve().is_relative_to, _LIBRARY_DIRECTORIES))


@cache
def _install_open_hook() -> None:
    def record_opened_path(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and hasattr(_thread_state, "opened_paths"):
            path, _, flags = arguments
            if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_RDWR):
                _thread_state.opened_paths.append(Path(os.fsdecode(path)).absolute())

    sys.addaudithook(record_opened_path)
