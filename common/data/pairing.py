"""Finding masks, and pairing them with their images by name."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

from ucda.common.data.image_files import (
    MASK_ENDING,
    NON_SEMANTIC_ENDING,
    find_frames,
    find_images,
    find_masks_beside_frames,
    index_by_stem,
    is_jpeg,
)
from ucda.common.data.label_encodings import load_encoding
from ucda.common.errors import UserError, format_truncated_list
from ucda.common.progress import logger

# Each is stripped after those before it. Roboflow renames x.jpg to x_jpg.rf.HASH.jpg.
_ENDINGS = (
    MASK_ENDING,
    re.compile(r"_(jpe?g|png|bmp|webp|tiff?)\.rf\.[0-9a-z]+$", re.IGNORECASE),
    re.compile(r"_(leftImg8bit|rgb_anon)$"),
)

_PairingKey = tuple[str, ...]


def _build_pairing_key(path: Path, ending_count: int) -> _PairingKey:
    """Return the directory names and the stem of `path`, without the first `ending_count` of `_ENDINGS`."""
    stem = path.stem
    for ending in _ENDINGS[:ending_count]:
        stem = ending.sub("", stem)
    # macOS stores file names in decomposed Unicode (NFD).
    return tuple(normalize("NFC", part) for part in (*path.parent.parts, stem))


def find_masks(
    directory: Path, encoding_name: str | None = None, image_directory: Path | None = None
) -> list[Path]:
    """Return one mask path per image, preferring the encoding's variant and then the colour variant.

    Frames beside their masks are omitted, as is `image_directory` if it is a subdirectory.
    """
    paths = find_images(directory, skip_output=False)
    if image_directory and directory.resolve() in image_directory.resolve().parents:
        subdirectory = image_directory.resolve().relative_to(directory.resolve())
        paths = [path for path in paths if not path.is_relative_to(subdirectory)]
    frame_paths = set(find_masks_beside_frames(paths).values())
    paths = [path for path in paths if path not in frame_paths]
    # JPEGs are frames. Only where there is nothing else are they masks, which the reader then refuses.
    paths = [path for path in paths if not is_jpeg(path)] or paths
    encoding_endings = load_encoding(encoding_name).files if encoding_name else ()
    preferred_endings = [*encoding_endings, "olor", ""]  # "olor" matches both _color and _labelColor
    variants_by_key = defaultdict(list)
    for path in index_by_stem(directory, paths).values():
        if not NON_SEMANTIC_ENDING.search(path.stem):
            # Stereo frames also end in _L, so that ending alone does not make a mask a variant of another.
            variants_by_key[_build_pairing_key(path, 0 if path.stem.endswith("_L") else 1)].append(path)
    return [
        next(path for ending in preferred_endings for path in variants if path.stem.endswith(ending))
        for variants in variants_by_key.values()
    ]


def find_matching_images(image_paths: Sequence[Path], mask_paths: Sequence[Path]) -> dict[Path, list[int]]:
    """Return the indices of the images that each mask may belong to. Either may omit leading directories."""
    tables: list[dict[_PairingKey, list[int]]] = [defaultdict(list) for _ in range(len(_ENDINGS) + 1)]
    for image_index, image_path in enumerate(image_paths):
        for ending_count, table in enumerate(tables):
            key = _build_pairing_key(image_path, ending_count)
            table[key].append(image_index)
            for start in range(1, len(key)):  # "" represents the omitted leading directories
                table["", *key[start:]].append(image_index)

    def find_candidates(mask_path: Path) -> list[int]:
        lookups = [(table, _build_pairing_key(mask_path, count)) for count, table in enumerate(tables)]
        # In order of priority: equal paths, a longer image path, a longer mask path.
        matches = [table.get(key) for table, key in lookups]
        matches += [table.get(("", *key)) for table, key in lookups]
        matches += [table.get(key[start:]) for table, key in lookups for start in range(1, len(key))]
        candidates: list[int] = next(filter(None, matches), [])
        return [index for index in candidates if image_paths[index].name == mask_path.name] or candidates

    return {mask_path: find_candidates(mask_path) for mask_path in mask_paths}


def group_masks_by_image(
    image_paths: Sequence[Path], mask_paths: Sequence[Path], mask_directory: Path, image_location: object
) -> dict[int, list[Path]]:
    """Return the masks under the index of their image. The last two arguments appear only in messages."""
    masks_by_index: dict[int, list[Path]] = defaultdict(list)
    unpaired_masks: list[Path] = []
    for mask_path, candidates in find_matching_images(image_paths, mask_paths).items():
        if len(candidates) > 1:
            image_names = format_truncated_list([image_paths[index] for index in candidates])
            raise UserError(
                f"{mask_directory}: {mask_path} could belong to {image_names}. "
                "Use the same directories and file names as the images."
            )
        (masks_by_index[candidates[0]] if candidates else unpaired_masks).append(mask_path)
    _skip_few_unpaired(unpaired_masks, len(masks_by_index), f"{mask_directory}: no image in {image_location}")
    return masks_by_index


def match_masks_to_images(
    image_paths: Sequence[Path], mask_paths: Sequence[Path], mask_directory: Path, image_location: object
) -> dict[int, Path]:
    """Return the result of `group_masks_by_image`, or raise UserError if an image has several masks."""
    masks_by_index = group_masks_by_image(image_paths, mask_paths, mask_directory, image_location)
    for index, paths in masks_by_index.items():
        if len(paths) > 1:
            raise UserError(
                f"{mask_directory}: both {paths[0]} and {paths[1]} belong to {image_paths[index]}. "
                "Remove one."
            )
    return {index: paths[0] for index, paths in masks_by_index.items()}


def _skip_few_unpaired(paths: Sequence[Path], pair_count: int, problem: str) -> None:
    """A few unpaired files are gaps in a copy of a data set. Many indicate a wrong directory or naming."""
    if len(paths) > max(pair_count // 20, min(3, pair_count // 2)):
        raise UserError(
            f"{problem} for {format_truncated_list(paths)}, while {pair_count} are paired. "
            "Check the directories and the names, or remove those files."
        )
    if paths:
        logger.warning(f"{problem} for {format_truncated_list(paths, 20)}. Skipping those files.")


def pair_masks(
    image_directory: Path, mask_directory: Path, encoding_name: str | None = None
) -> list[tuple[Path, Path]]:
    """Return (image path, mask path) for every image that has a mask."""
    image_paths = find_frames(image_directory)
    mask_paths = find_masks(mask_directory, encoding_name, image_directory)
    if mask_directory.resolve().is_relative_to(image_directory.resolve()):
        subdirectory = mask_directory.resolve().relative_to(image_directory.resolve())
        masks_among_images = {subdirectory / path for path in mask_paths}
        image_paths = [path for path in image_paths if path not in masks_among_images]
    index_by_stem(image_directory, image_paths)
    masks_by_index = match_masks_to_images(image_paths, mask_paths, mask_directory, image_directory)
    unpaired_images = [path for index, path in enumerate(image_paths) if index not in masks_by_index]
    _skip_few_unpaired(
        unpaired_images, len(masks_by_index), f"{image_directory}: no mask in {mask_directory}"
    )
    return [
        (image_directory / image_paths[index], mask_directory / mask_path)
        for index, mask_path in sorted(masks_by_index.items())
    ]
