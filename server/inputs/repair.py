"""Damaged files in a run directory: the summary and the model are rebuilt, and any other file is reported."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
from PIL import Image

from ucda.common.data import codec
from ucda.common.data.images import read_encoded_size
from ucda.common.errors import MalformedError, UserError, format_truncated_list
from ucda.common.models.serialisation import load_model
from ucda.common.parallel import prefetch_results
from ucda.common.progress import logger
from ucda.server.run.stored_run import StoredRun
from ucda.server.run.summary_schema import Summary

FileCheck = Callable[[bytes], object]
"""Raises an exception if the file's contents are damaged."""


def _get_model_stage(run: StoredRun) -> str:
    """Return the name of the stage that writes the run's model."""
    if not (parent := run.manifest.parent):
        is_finetuned = run.directory.inputs.masks.list_ids() and not run.manifest.settings.teacher
        return "learn" if is_finetuned else "distil"
    if parent.distils:
        return "distil"
    return "learn from answers" if parent.learns_answers else "learn"


def reopen_damaged_stages(run: StoredRun) -> None:
    """If the summary or the model of a finished stage is unreadable, mark the run as unfinished."""
    directory = run.directory
    stages = run.state.stages
    model_stage = _get_model_stage(run)
    has_model = run.manifest.settings.student.enabled and (directory.is_finished or model_stage in stages)
    if has_model and not _is_readable(lambda: load_model(directory.model)):
        damaged_path = directory.model
        reopened_stages = [model_stage, "assess the student", "score the student", "score on the masks"]
    elif directory.is_finished and not _is_readable(lambda: Summary.load(directory.summary_file)):
        damaged_path = directory.summary_file
        reopened_stages = []
    else:
        return
    if not stages:
        raise UserError(
            f"{damaged_path}: is missing or damaged, and cannot be rebuilt without "
            f"{directory.state_file.name}. Restore one of them, or use a new output directory (--out)."
        )
    logger.warning(f"{damaged_path} is missing or damaged. Rebuilding it.")
    directory.summary_file.unlink(missing_ok=True)
    for name in reopened_stages:
        stages.pop(name, None)
    run.state.save()


@contextmanager
def report_damaged_files(run_directory: Path) -> Iterator[None]:
    """After an exception, look for stored files that caused it. A run that succeeds checks no file."""
    try:
        yield
    except Exception as error:
        if damaged_paths := _find_damaged_files(run_directory):
            raise UserError(
                f"{format_truncated_list(damaged_paths)}: damaged. "
                "Restore from a backup, or start again with a new output directory (--out)."
            ) from error
        raise


def _is_readable(read_file: Callable[[], object]) -> bool:
    try:
        read_file()
    except (PermissionError, MemoryError):
        raise
    except Exception:  # each decoder has its own exception types
        return False
    return True


def _check_jpeg(data: bytes) -> None:
    read_encoded_size(data)
    if not data.endswith(b"\xff\xd9"):
        raise MalformedError("a JPEG without its end marker")


_CHECKS_BY_STORE_NAME: dict[str, FileCheck] = {
    "images": _check_jpeg,
    "anonymised": _check_jpeg,
    "source-images": _check_jpeg,
    "masks": lambda data: Image.open(io.BytesIO(data)).load(),
    "logits": codec.check_logits_frame,
    "prototypes": safetensors.torch.load,
    "supervision": codec.check_zstd_frame,
    "source-labels": codec.check_zstd_frame,
}


def _list_checks(run_directory: Path) -> Iterator[tuple[Path, FileCheck]]:
    for path in sorted(run_directory.rglob("*.bin")):
        parts = path.relative_to(run_directory).parts
        if parts[0] != "owners" and (names := [part for part in parts if part in _CHECKS_BY_STORE_NAME]):
            yield path, _CHECKS_BY_STORE_NAME[names[0]]


def _find_damaged_files(run_directory: Path) -> list[Path]:
    def get_path_if_damaged(path_and_check: tuple[Path, FileCheck]) -> Path | None:
        path, check_file = path_and_check
        return None if _is_readable(lambda: check_file(path.read_bytes())) else path

    return list(filter(None, prefetch_results(get_path_if_damaged, _list_checks(run_directory))))
