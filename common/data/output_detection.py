"""Detecting the images and directories that ucda wrote, so that they are never read as frames."""

from contextlib import suppress
from pathlib import Path

from PIL import Image

MASKS_DIRECTORY = "masks"
OVERLAYS_DIRECTORY = "overlays"
CHECK_PREFIX = "check-"
CHECK_COMMENT = b"ucda check"


def is_run_or_selection(directory: Path) -> bool:
    """Return whether `directory` is the output of `adapt` or `select`."""
    is_run = (directory / "run.json").is_file() and (directory / "ledger.json").is_file()
    return is_run or (
        (directory / "cvat" / "images.zip").is_file() and (directory / MASKS_DIRECTORY).is_dir()
    )


def is_output_directory(directory: Path) -> bool:
    """Return whether `directory` is the output of `adapt`, `select` or `predict`."""
    if directory.name in (MASKS_DIRECTORY, OVERLAYS_DIRECTORY):
        return directory.with_name(OVERLAYS_DIRECTORY).is_dir()
    return is_run_or_selection(directory)


def is_output_file(path: Path) -> bool:
    """Return whether `path` is an image that `check --images` wrote."""
    if path.name.startswith(CHECK_PREFIX):
        with suppress(OSError), Image.open(path, formats=["JPEG"]) as image:
            return image.info.get("comment") == CHECK_COMMENT
    return False
