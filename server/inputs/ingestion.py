"""Copying a user's images, videos and validation set into a run directory, as numbered images."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import normalize, pad

from ucda.common.atomic_io import write_bytes
from ucda.common.data.classes import ClassSet
from ucda.common.data.image_files import index_by_stem
from ucda.common.data.images import (
    compute_file_digest,
    encode_image,
    get_image_size,
    get_orientation,
    read_encoded_size,
)
from ucda.common.data.labelled_dataset import LabelledDataset
from ucda.common.data.masks import UPRIGHT, encode_mask
from ucda.common.data.supervision import VOID
from ucda.common.errors import prefix_errors
from ucda.common.parallel import read_files_parallel
from ucda.common.progress import logger, track_progress
from ucda.common.store import Store
from ucda.server.media import video
from ucda.server.media.ignore_mask import IgnoreMasks
from ucda.server.media.media_files import MediaFiles
from ucda.server.method.selection import select_k_centres
from ucda.server.run.directory import ImageSetDirectory
from ucda.server.run.manifest import ImageRecord, format_path
from ucda.server.run.settings import Settings

_THUMBNAIL_SIZE = (64, 36)


def compute_media_digests(media: MediaFiles) -> dict[str, str]:
    digests = read_files_parallel(compute_file_digest, [media.directory / name for name in media.names])
    return dict(zip(map(format_path, media.names), digests, strict=True))


@dataclass(frozen=True)
class IngestedImages:
    sent: list[ImageRecord]
    spare: list[ImageRecord]
    near_duplicates: list[ImageRecord]


@dataclass(frozen=True)
class _Frame:
    record: ImageRecord
    temporary_file: Path
    thumbnail: np.ndarray


def ingest_media(
    media: MediaFiles, store: Store, settings: Settings, ignore_masks: IgnoreMasks | None
) -> IngestedImages:
    """Store every frame at the working size. Ids go to the sent, the spare, then the duplicate frames."""
    index_by_stem(media.directory, media.image_names)  # otherwise it would fail only after labelling
    white_level = media.find_white_level()

    def ingest_file(file_index: int) -> list[_Frame]:
        name = media.names[file_index]
        path = media.directory / name
        is_video = video.is_video(name)
        with prefix_errors(path):
            mask_name = ignore_masks.find_name(path) if ignore_masks else None
        frames = []
        digest = None
        for frame_number, image in media.read_frames(name, settings.fps, white_level):
            with prefix_errors(path):
                image = ignore_masks.get_mask(mask_name).blank_image(image) if ignore_masks else image
                data = encode_image(image, settings.size)
            size = read_encoded_size(data)
            digest = digest or compute_file_digest(path)
            record = ImageRecord(
                name=format_path(name / f"{frame_number:06d}.jpg" if is_video else name),
                digest=digest,
                size=size,
                original=None if size == get_image_size(image) else get_image_size(image),
                video=format_path(name) if is_video else None,
                orientation=get_orientation(image) or UPRIGHT,
                ignore_mask=mask_name,
            )
            temporary_file = store.directory / f"{file_index}-{frame_number}.new"
            write_bytes(temporary_file, data)
            thumbnail = np.asarray(image.resize(_THUMBNAIL_SIZE, Image.Resampling.BOX))
            frames.append(_Frame(record, temporary_file, thumbnail))
        advance()
        return frames

    with track_progress("Reading images", len(media.names)) as advance:
        frames_by_file = read_files_parallel(ingest_file, range(len(media.names)))
    all_frames = [frame for frames in frames_by_file for frame in frames]
    distinct, duplicates = _split_near_duplicates(all_frames, settings.near_duplicate)
    if duplicates:
        logger.info(
            f"{len(duplicates)} of {len(all_frames)} frames are nearly the same as the one before, "
            "and are held back."
        )
    sent, spare = _split_diverse_subset(distinct, settings.max_images)
    if spare:
        logger.info(
            f"Owners get a diverse {len(sent)} of {len(distinct)} frames. --max-images sets how many."
        )
    for image_id, frame in enumerate(sent + spare + duplicates):
        frame.temporary_file.replace(store.get_path(image_id))
    return IngestedImages(*([frame.record for frame in frames] for frames in (sent, spare, duplicates)))


def _split_diverse_subset(frames: list[_Frame], max_count: int) -> tuple[list[_Frame], list[_Frame]]:
    """Return `max_count` frames by k-centre selection on their thumbnails, and the others shuffled."""
    if len(frames) <= max_count:
        return frames, []
    thumbnails = np.array([Image.fromarray(frame.thumbnail).reduce(4) for frame in frames])
    vectors = torch.from_numpy(thumbnails).flatten(1).float()
    # With one large constant coordinate, the angle between two vectors follows their Euclidean distance.
    vectors = pad(vectors - vectors.mean(0), (0, 1), value=255 * vectors.shape[1] ** 0.5)
    selected = select_k_centres(normalize(vectors, dim=1), torch.ones(len(frames)), max_count, ())
    others = [index for index in np.random.default_rng(0).permutation(len(frames)) if index not in selected]
    return [frames[index] for index in sorted(selected)], [frames[index] for index in others]


def _split_near_duplicates(frames: list[_Frame], min_change: int) -> tuple[list[_Frame], list[_Frame]]:
    """Compare by the maximum pixel change and not the mean, so that one pedestrian makes a frame distinct."""
    distinct = frames[:1]
    duplicates: list[_Frame] = []
    for frame in frames[1:]:
        change = np.abs(frame.thumbnail.astype(np.int16) - distinct[-1].thumbnail).max()
        is_duplicate = change < min_change and frame.record.size == distinct[-1].record.size
        (duplicates if is_duplicate else distinct).append(frame)
    return distinct, duplicates


def ingest_validation_set(
    dataset: LabelledDataset,
    directory: ImageSetDirectory,
    classes: ClassSet,
    longest_side: int,
    ignore_masks: IgnoreMasks | None,
) -> list[ImageRecord]:
    read_pair = dataset.create_pair_reader(classes)
    pairs = dataset.pairs

    def ingest_pair(image_id: int) -> tuple[ImageRecord, bool]:
        """Also return whether the mask has a pixel that is not void."""
        image_path, mask_path = pairs[image_id]
        image, mask = read_pair(image_path, mask_path)
        with prefix_errors(image_path):
            mask_name = ignore_masks.find_name(image_path) if ignore_masks else None
            if ignore_masks:
                ignore_mask = ignore_masks.get_mask(mask_name)
                mask = mask.masked_fill(ignore_mask.get_mask_for_image(image), VOID)
                image = ignore_mask.blank_image(image)
            data = encode_image(image, longest_side)
        size = read_encoded_size(data)
        directory.images[image_id] = data
        directory.masks[image_id] = encode_mask(mask, size)
        name = format_path(image_path.relative_to(dataset.images))
        record = ImageRecord(
            name=name, digest=compute_file_digest(image_path), size=size, ignore_mask=mask_name
        )
        return record, bool((mask != VOID).any())

    records, has_labels = zip(*read_files_parallel(ingest_pair, range(len(pairs))), strict=True)
    if not any(has_labels):
        raise dataset.make_all_void_error()
    return list(records)
