"""Finding users' image files, and telling frames from masks by their names."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

from ucda.common.data.output_detection import is_output_directory, is_output_file, is_run_or_selection
from ucda.common.errors import UserError, format_truncated_list
from ucda.common.progress import logger

JPEG_SUFFIXES = (".jpg", ".jpeg")
SUFFIXES = (*JPEG_SUFFIXES, ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm")

_DATASET_MASK_ENDING = (
    r"(_gt(Fine|Coarse)?)?_(labelIds|labelTrainIds|labelColor|train_id|train_color)$|_gt(Fine|Coarse)_color$"
)
MASK_ENDING = re.compile(rf"{_DATASET_MASK_ENDING}|_(L|mask)$")
_MASK_DIRECTORY = re.compile(
    r"masks?|labels?|annotations?|ann_dir|\w*annot|gt|SegmentationClass", re.IGNORECASE
)
NON_SEMANTIC_ENDING = re.compile(r"_gt(Fine|Coarse)?_(instanceIds|instanceTrainIds|invIds|invGray|panoptic)$")


def find_images(
    root_directory: Path, suffixes: tuple[str, ...] = SUFFIXES, skip_output: bool = True
) -> list[Path]:
    """Return the sorted paths of all images under `root_directory`, recursively and relative to it.

    Hidden names and symlinks to an ancestor directory are skipped. With `skip_output`, so is ucda's output.
    """
    if not root_directory.is_dir():
        cause = "not a directory" if root_directory.exists() else "no such directory"
        raise UserError(f"{root_directory}: {cause}. Check the path.")
    if skip_output and is_run_or_selection(root_directory):
        raise UserError(
            f"{root_directory}: is the output of `ucda adapt` or `select`. Give a directory of frames."
        )
    image_paths: list[Path] = []
    skipped_paths: list[Path] = []
    visited_directories = set()
    for parent, subdirectories, file_names in os.walk(root_directory, onerror=_raise_error, followlinks=True):
        directory = Path(parent)
        if directory.resolve() in visited_directories:  # a second link to the same directory
            subdirectories.clear()
            continue
        if directory != root_directory and (
            _is_symlink_to_ancestor(directory) or (skip_output and is_output_directory(directory.resolve()))
        ):
            skipped_paths.append(directory)
            subdirectories.clear()
            continue
        visited_directories.add(directory.resolve())
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        for name in file_names:
            if name.lower().endswith(suffixes) and not name.startswith("."):
                path = directory / name
                if skip_output and is_output_file(path):
                    skipped_paths.append(path)
                else:
                    image_paths.append(path)
    if skipped_paths:
        logger.info(
            "Skipped as ucda's own output, or as a symlink to an ancestor directory: "
            f"{format_truncated_list(sorted(skipped_paths))}."
        )
    if not image_paths:
        raise UserError(f"{root_directory}: contains no images ({', '.join(suffixes)}). Check the path.")
    return sorted(path.relative_to(root_directory) for path in image_paths)


def _is_symlink_to_ancestor(directory: Path) -> bool:
    """Return whether `directory` is a symlink to one of its path's parents, or to an ancestor of one."""
    if not directory.is_symlink():
        return False
    target = directory.resolve()
    return any(parent.resolve().is_relative_to(target) for parent in directory.absolute().parents)


def _raise_error(error: OSError) -> None:
    raise error


def index_by_stem(directory: Path, paths: Sequence[Path]) -> dict[Path, Path]:
    """Index `paths` by the path without its suffix, which is the key that pairs an image with its mask."""
    paths_by_key: dict[str, Path] = {}
    for path in paths:
        existing_path = paths_by_key.setdefault(normalize("NFC", str(path.with_suffix(""))), path)
        if existing_path != path:
            raise UserError(
                f"{directory}: {existing_path} and {path} differ only in their suffix, so their masks would "
                "have one name. Rename one or, if it is a copy or a mask, move it to another directory."
            )
    return {path.with_suffix(""): path for path in paths_by_key.values()}


def is_jpeg(path: Path) -> bool:
    return path.suffix.lower() in JPEG_SUFFIXES


def find_masks_beside_frames(paths: Sequence[Path]) -> dict[Path, Path]:
    """Return mask → frame, for each file such as x_mask.png that is in one directory with its frame."""
    paths_by_stem = {path.with_suffix(""): path for path in paths}
    frames = {
        path: paths_by_stem.get(path.parent / MASK_ENDING.sub("", path.stem))
        for path in paths
        if MASK_ENDING.search(path.stem) and not is_jpeg(path)
    }
    return {mask: frame for mask, frame in frames.items() if frame}


def _find_masks_in_own_directory(paths: Sequence[Path]) -> set[Path]:
    """Return each file such as labels/x.png for which there is a frame x in another kind of directory."""
    candidates = {
        path for path in paths if not is_jpeg(path) and any(map(_MASK_DIRECTORY.fullmatch, path.parent.parts))
    }
    frame_stems = {path.stem for path in paths if path not in candidates}
    return {path for path in candidates if {path.stem, MASK_ENDING.sub("", path.stem)} & frame_stems}


def find_frames(root_directory: Path, suffixes: tuple[str, ...] = SUFFIXES) -> list[Path]:
    """Return the result of `find_images` without the files whose names mark them as masks."""
    paths = find_images(root_directory, suffixes)
    mask_paths = set(find_masks_beside_frames(paths)) | _find_masks_in_own_directory(paths)
    mask_paths |= {
        path
        for path in paths
        if re.search(_DATASET_MASK_ENDING, path.stem) or NON_SEMANTIC_ENDING.search(path.stem)
    }
    if len(mask_paths) == len(paths):
        raise UserError(
            f"{root_directory}: contains only masks, such as {paths[0]}. Give the directory of their frames."
        )
    if mask_paths:
        logger.info(
            f"Not read as frames, because they are masks: {format_truncated_list(sorted(mask_paths), 3)}."
        )
    return [path for path in paths if path not in mask_paths]
