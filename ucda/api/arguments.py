"""Validating the public functions' arguments. A message names both the parameter and its option."""

import os
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from numbers import Integral
from pathlib import Path

import torch

from ucda.common.data.classes import ClassSet, load_classes
from ucda.common.data.labelled_dataset import LabelledDataset
from ucda.common.errors import UserError, format_error
from ucda.common.models.device import CPU_FLOAT32, Device, explain_out_of_memory, select_device
from ucda.common.training import distributed

StrPath = str | os.PathLike[str]
DeviceName = str | torch.device
ClassesSource = StrPath | Sequence[str] | ClassSet
"""The name of a class set, a class file, or a list of class names."""

_OPTIONS_BY_PARAMETER = {
    "sources": "--source",
    "owners": "--owner",
    "validation_images": "--val-images",
    "validation_labels": "--val-labels",
    "output_directory": "--out",
    "output_file": "--out",
    "report_file": "--report",
    "requirements": "--require",
    "settings": "--config",
    "batch_size": "--batch",
    "queue_size": "--queue",
}


def isolate_call[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Decorate a public function: restore the caller's RNG and warning filters, and convert OSError."""

    @wraps(function)
    def call_function(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        try:
            # Building any model draws from the generator, and lazily imported libraries add filters.
            with CPU_FLOAT32.fork_rng(), warnings.catch_warnings(), explain_out_of_memory():
                return function(*arguments, **options)
        except OSError as error:
            raise UserError(format_error(error)) from error

    return call_function


def get_option_name(parameter_name: str) -> str:
    return _OPTIONS_BY_PARAMETER.get(parameter_name, f"--{parameter_name.replace('_', '-')}")


def format_parameter(name: str) -> str:
    return f"{name} ({get_option_name(name)})"


def require_all_or_none(**arguments: object) -> None:
    given_count = sum(value is not None for value in arguments.values())
    if 0 < given_count < len(arguments):
        raise UserError(f"Give {' and '.join(map(format_parameter, arguments))} together.")


def parse_integer(name: str, value: object, minimum: int, maximum: int | None = None) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= minimum and (maximum is None or number <= maximum):
            return number
    bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum:,}"
    raise UserError(f"{format_parameter(name)} is {value!r}, expected an integer {bounds}.")


def list_paths(paths: StrPath | Sequence[StrPath]) -> list[Path]:
    """A single path counts as a list of one."""
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else list(map(Path, paths))


def resolve_classes(classes: ClassesSource) -> ClassSet:
    if isinstance(classes, ClassSet):
        return classes
    if isinstance(classes, str | os.PathLike):
        return load_classes(os.fspath(classes))
    return ClassSet.parse({"classes": classes}, "classes")


def create_dataset(images: StrPath, labels: StrPath, encoding: StrPath) -> LabelledDataset:
    return LabelledDataset(Path(images), Path(labels), os.fspath(encoding))


def select_training_device(name: DeviceName) -> Device:
    device = select_device(name)
    distributed.check_device(device)
    return device
