"""Writing class-id masks and colour overlays for images, and overlay videos."""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from PIL import Image
from torch import Tensor

from ucda.api.arguments import ClassesSource, DeviceName, StrPath, isolate_call
from ucda.api.predictor import Predictor, load_model
from ucda.common.atomic_io import open_atomic, write_bytes
from ucda.common.data.image_files import index_by_stem
from ucda.common.data.images import compute_file_digest, read_image
from ucda.common.data.masks import save_upright_mask
from ucda.common.data.output_detection import MASKS_DIRECTORY, OVERLAYS_DIRECTORY
from ucda.common.errors import UserError, format_truncated_list
from ucda.common.parallel import FRAME_PREFETCH_COUNT, prefetch_results, read_files_parallel
from ucda.common.progress import track_progress
from ucda.server.media.media_files import MediaFiles
from ucda.server.media.video import count_frames, is_video, read_video_frames, write_video
from ucda.server.media.visualisation import draw_overlay

# Holds a digest of the inputs until every output is written.
_UNFINISHED_JOB_FILE = ".ucda-predict"


@isolate_call
def predict_files(
    model: StrPath | Predictor,
    input_path: StrPath,
    *,
    output_directory: StrPath,
    classes: ClassesSource | None = None,
    ignore_mask: StrPath | None = None,
    window: int | None = None,
    device: DeviceName = "auto",
) -> int:
    """Write masks/ and overlays/, which mirror the input's tree, and return the number of input files.

    `input_path` is an image, a video or a directory of both. `load_model` describes the other arguments.
    """
    path = Path(input_path)
    if not path.exists():
        raise UserError(f"{path}: no such image or directory. Check the path.")
    load_predictor = partial(
        load_model, model, classes=classes, ignore_mask=ignore_mask, window=window, device=device
    )
    media = MediaFiles(path.parent, [Path(path.name)]) if path.is_file() else MediaFiles.find(path)
    return _write_masks_and_overlays(load_predictor, media, Path(output_directory))


def _write_masks_and_overlays(
    load_predictor: Callable[[], Predictor], media: MediaFiles, output_directory: Path
) -> int:
    outputs_by_input: dict[Path, tuple[Path, ...]] = {
        media.directory / name: (
            output_directory / MASKS_DIRECTORY / f"{stem}.png",
            output_directory / OVERLAYS_DIRECTORY / f"{stem}.jpg",
        )
        for stem, name in index_by_stem(media.directory, media.image_names).items()
    }
    for stem, name in index_by_stem(media.directory, media.video_names).items():
        outputs_by_input[media.directory / name] = (output_directory / OVERLAYS_DIRECTORY / f"{stem}.mp4",)
    existing_paths = [path for outputs in outputs_by_input.values() for path in outputs if path.exists()]
    job_path = output_directory / _UNFINISHED_JOB_FILE
    if existing_paths and not job_path.exists():
        raise UserError(
            f"{output_directory}: would overwrite {format_truncated_list(existing_paths, 2)}. "
            "Use another output directory (--out)."
        )
    predictor = load_predictor()
    read_frame = partial(read_image, white_level=media.find_white_level())

    def check_input(path: Path) -> str:
        predictor.check_image(path, next(read_video_frames(path))[2] if is_video(path) else read_frame(path))
        return f"{outputs_by_input[path][0].relative_to(output_directory)!r}{compute_file_digest(path)}"

    # Every input is checked first, so a bad file leaves no partial output.
    job_inputs = [
        read_files_parallel(check_input, list(outputs_by_input)),
        predictor.compute_model_digest(),
        predictor.classes,
        predictor.window,
        predictor.ignore_masks and predictor.ignore_masks.compute_digest(),
    ]
    job_digest = hashlib.sha256(repr(job_inputs).encode()).hexdigest().encode()
    if existing_paths and job_path.read_bytes() != job_digest:
        raise UserError(
            f"{output_directory}: holds an unfinished prediction with another model, images or options. "
            "Give the same ones to resume it, or use another output directory (--out)."
        )
    write_bytes(job_path, job_digest)
    (output_directory / OVERLAYS_DIRECTORY).mkdir(exist_ok=True)  # `find_images` recognises the output by it
    pending_paths = [path for path, outputs in outputs_by_input.items() if not all(map(Path.exists, outputs))]

    def write_outputs(prediction: tuple[Path, Image.Image, Tensor]) -> None:
        path, image, class_ids = prediction
        mask_path, overlay_path = outputs_by_input[path]
        with open_atomic(mask_path) as file:
            save_upright_mask(Image.fromarray(class_ids.numpy()), file)
        with open_atomic(overlay_path) as file:
            draw_overlay(image, class_ids, predictor.classes).save(file, "JPEG", quality=90)

    if image_paths := [path for path in pending_paths if not is_video(path)]:
        images = zip(
            image_paths, prefetch_results(read_frame, image_paths, FRAME_PREFETCH_COUNT), strict=True
        )
        with track_progress("Predicting", len(media.image_names)) as advance:
            advance(len(media.image_names) - len(image_paths))
            for _ in prefetch_results(
                write_outputs, predictor.predict_stream(images, Path), FRAME_PREFETCH_COUNT
            ):
                advance()
    for path in filter(is_video, pending_paths):
        _write_overlay_video(predictor, path, *outputs_by_input[path])
    job_path.unlink(missing_ok=True)
    return len(outputs_by_input)


def _write_overlay_video(predictor: Predictor, video_path: Path, output_path: Path) -> None:
    def read_frames() -> Iterator[tuple[float, Image.Image]]:
        for _, timestamp, image in read_video_frames(video_path):
            predictor.check_image(video_path, image)
            yield timestamp, image

    def draw_overlays() -> Iterator[tuple[float, Image.Image]]:
        for timestamp, image, class_ids in predictor.predict_stream(read_frames(), lambda _: video_path):
            yield timestamp, draw_overlay(image, class_ids, predictor.classes)
            advance()

    with track_progress(f"Predicting {video_path.name}", count_frames(video_path)) as advance:
        write_video(output_path, draw_overlays())
