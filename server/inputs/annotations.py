"""Reading the masks that come back from labelling, and matching them to a run's images."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from torch import Tensor

from ucda.common.data.label_encodings import split_encoding_name
from ucda.common.data.mask_reader import MaskReader
from ucda.common.data.masks import decode_mask, encode_mask, orient_mask
from ucda.common.data.pairing import (
    find_masks,
    find_matching_images,
    group_masks_by_image,
    match_masks_to_images,
)
from ucda.common.data.supervision import VOID
from ucda.common.errors import UserError, format_truncated_list
from ucda.common.parallel import read_files_parallel
from ucda.common.progress import logger
from ucda.server.inputs import cvat
from ucda.server.run.image_set import ImageSet

_CVAT_COPY_ENDING = re.compile(r"_\d+$")


def _list_image_names(target: ImageSet) -> list[Path]:
    return [Path(record.name) for record in target.records]


def _match_mask_names(target: ImageSet, labels_path: Path, mask_names: Sequence[Path]) -> dict[int, Path]:
    """Return image id → the name of its mask."""
    run_name = f"the run {target.directory.path}"
    return match_masks_to_images(_list_image_names(target), mask_names, labels_path, run_name)


def _group_cvat_readers(
    target: ImageSet, labels_path: Path, readers: cvat.Readers
) -> dict[int, list[Callable[[], Tensor]]]:
    """Return image id → a reader for each copy of that frame in the export."""
    image_names = _list_image_names(target)
    readers = dict(readers)
    for name, candidates in find_matching_images(image_names, list(readers)).items():
        # CVAT exports a second x.jpg in one subset as x_1.jpg.
        original_name = name.with_name(_CVAT_COPY_ENDING.sub("", name.stem) + name.suffix)
        if not candidates and original_name != name and original_name in readers:
            readers[name.name / original_name] = readers.pop(name)
    names_by_id = group_masks_by_image(
        image_names, list(readers), labels_path, f"the run {target.directory.path}"
    )
    return {image_id: [readers[name] for name in names] for image_id, names in names_by_id.items()}


def _merge_copies(copies: Sequence[Tensor], labels_path: Path, image_name: str) -> Tensor:
    """Return the union of what is drawn on the copies of one frame, unless they contradict each other."""
    merged, *other_copies = copies
    for copy in other_copies:
        if copy.shape != merged.shape or ((copy != merged) & (copy != VOID) & (merged != VOID)).any():
            raise UserError(
                f"{labels_path}: holds {image_name} in several tasks, with different labels. "
                "Delete its annotations in all but one, or export that task alone."
            )
        merged = merged.where(merged != VOID, copy)
    return merged


def list_labelled_images(target: ImageSet, labels_path: Path) -> list[int]:
    """A CVAT export also lists the frames with no annotation, which are omitted here."""
    if readers := cvat.read_export(labels_path, target.classes):
        return sorted(
            image_id
            for image_id, copies in _group_cvat_readers(target, labels_path, readers).items()
            if any((read_copy() != VOID).any() for read_copy in copies)
        )
    return sorted(_match_mask_names(target, labels_path, find_masks(labels_path)))


def _open_labels(
    target: ImageSet, labels_path: Path, encoding: str | None
) -> tuple[dict[int, Path], Callable[[int], Tensor]]:
    """Return image id → the name of its mask, and a function that reads an image's upright mask."""
    encoding_name, follows = split_encoding_name(encoding or "cvat")
    if readers := cvat.read_export(labels_path, target.classes):
        readers_by_id = _group_cvat_readers(target, labels_path, readers)

        def read_cvat_mask(image_id: int) -> Tensor:
            record = target.records[image_id]
            size = record.original or record.size
            mask = _merge_copies([read() for read in readers_by_id[image_id]], labels_path, record.name)
            # CVAT shows a frame upright.
            return orient_mask(
                mask, size, record.orientation, follows or ("upright" if mask.shape == size else None)
            )

        return {image_id: Path(target.records[image_id].name) for image_id in readers_by_id}, read_cvat_mask
    if not encoding or encoding_name == "cvat":
        find_masks(labels_path)
        raise UserError(f"{labels_path}: holds plain masks and no CVAT export, so give their --encoding.")
    names = _match_mask_names(target, labels_path, find_masks(labels_path, encoding))
    mask_reader = MaskReader.create(encoding, target.classes, [labels_path / name for name in names.values()])

    def read_mask_file(image_id: int) -> Tensor:
        record = target.records[image_id]
        return mask_reader.read(
            labels_path / names[image_id], record.original or record.size, record.orientation
        )

    return names, read_mask_file


def read_masks(target: ImageSet, labels_path: Path, encoding: str | None) -> dict[int, bytes]:
    """Return image id → its mask as a run stores it. The error names every invalid mask."""
    mask_names, read_upright_mask = _open_labels(target, labels_path, encoding)

    def read_mask(image_id: int) -> bytes:
        record = target.records[image_id]
        mask = read_upright_mask(image_id)
        mask_height, mask_width = mask.shape
        if (mask_height, mask_width) not in (record.original, record.size):
            height, width = record.original or record.size
            raise UserError(
                f"{labels_path / mask_names[image_id]}: is {mask_width}×{mask_height}, but {record.name} is "
                f"{width}×{height}. Each mask must have its image's size."
            )
        if ignore_mask := target.get_ignore_mask(image_id):
            mask = mask.masked_fill(ignore_mask.get_pixel_mask((mask_height, mask_width)), VOID)
        return encode_mask(mask, record.size)

    masks = dict(zip(mask_names, read_files_parallel(read_mask, list(mask_names)), strict=True))
    void_ids = [image_id for image_id, mask in masks.items() if (decode_mask(mask) == VOID).all()]
    if len(void_ids) == len(masks):
        raise UserError(
            f"{labels_path}: no pixel has one of the run's classes. Check the labels and --encoding."
        )
    if void_ids:
        void_names = format_truncated_list([mask_names[image_id] for image_id in void_ids])
        logger.warning(f"Nothing is labelled in {void_names}. Skipping those masks.")
    return {image_id: mask for image_id, mask in sorted(masks.items()) if image_id not in void_ids}
