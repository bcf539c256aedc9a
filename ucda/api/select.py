"""Selecting the images to label, and writing the files to label them with."""

import csv
import io
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from ucda.api.arguments import DeviceName, StrPath, format_parameter, isolate_call, parse_integer
from ucda.api.predictor import Predictor, load_model
from ucda.common.atomic_io import (
    create_private_directory,
    open_atomic,
    require_empty_directory,
    write_bytes,
    write_json,
)
from ucda.common.data.images import (
    compute_file_digest,
    convert_to_tensor,
    get_image_size,
    is_wide_image_file,
    read_image,
)
from ucda.common.data.masks import save_upright_mask
from ucda.common.data.supervision import VOID
from ucda.common.errors import UserError
from ucda.common.models.segmenter import Segmenter
from ucda.common.models.student import get_student_net
from ucda.common.progress import track_progress
from ucda.server.inputs import cvat
from ucda.server.inputs.annotations import list_labelled_images
from ucda.server.inputs.derived_run import open_finished_run
from ucda.server.inputs.repair import report_damaged_files
from ucda.server.media.visualisation import colourise_mask, draw_contact_sheet, draw_overlay
from ucda.server.method.selection import CandidatePool, compute_selection_metrics, rank_images
from ucda.server.report.stored_predictions import open_cached_features
from ucda.server.run.stored_run import StoredRun
from ucda.server.stages.embed_images import embed_images
from ucda.server.stages.model_factory import create_guide

_METHODS = ("coverage", "rdkc", "k-centre", "entropy", "random")
_EMBEDDING_METHODS = ("rdkc", "k-centre")
_SHEET_IMAGE_COUNT = 60
_SHEET_COLUMN_COUNT = 3
_THUMBNAIL_SIDE = 300


@dataclass(frozen=True)
class Selection:
    directory: Path
    """Holds the images, the model's masks, the files for CVAT and the contact sheet."""
    image_names: list[str]
    """Best first, relative to the run's image directory."""
    scores: list[float]
    """Each image's score when it was selected."""
    metrics: dict[str, float | None]
    """The measures of the selection that selection.json holds."""


@isolate_call
def select_images(
    run: StrPath,
    *,
    budget: int,
    output_directory: StrPath,
    labels: StrPath | None = None,
    method: str = "coverage",
    seed: int = 0,
    device: DeviceName = "auto",
) -> Selection:
    """Select the images of a finished run that are most worth labelling, and write them out for CVAT.

    Args:
        run: The finished run.
        budget: The number of further images to label.
        output_directory: A new or empty directory.
        labels: Masks or a CVAT export, whose images count as already labelled.
        method: "coverage", "rdkc", "k-centre", "entropy" or "random".
        seed: The seed of the "random" method.
        device: "auto", "cpu", "cpu-float32", "cuda" or "cuda:N".
    """
    budget = parse_integer("budget", budget, 1)
    seed = parse_integer("seed", seed, 0, 2**63 - 1)
    if method not in _METHODS:
        raise UserError(f"{format_parameter('method')} is {method!r}, expected one of {', '.join(_METHODS)}.")
    directory = Path(output_directory)
    stored_run = open_finished_run(Path(run))
    target = stored_run.target
    mask_ids = set(stored_run.directory.inputs.masks.list_ids())
    if labels is not None:
        mask_ids.update(list_labelled_images(target, Path(labels)))
    labelled_ids = [image_id for image_id in target.ids if image_id in mask_ids]
    if budget > (unlabelled_count := len(target.ids) - len(labelled_ids)):
        raise UserError(
            f"{format_parameter('budget')} is {budget}, but {stored_run.directory.path} has only "
            f"{unlabelled_count} images without labels."
        )
    require_empty_directory(directory)

    predictor = load_model(run, device=device)
    with report_damaged_files(stored_run.directory.path):
        pool = embed_run_images(stored_run, predictor, needs_all_layers=method in _EMBEDDING_METHODS)
    scores_by_id = rank_images(pool, method, budget, labelled_ids, seed)
    scores_by_name = {target.records[image_id].name: score for image_id, score in scores_by_id.items()}
    exact_metrics = compute_selection_metrics(pool, [*labelled_ids, *scores_by_id])
    metrics = {name: value and round(value, 4) for name, value in exact_metrics.items()}
    description = {"method": method, "budget": budget, "already_labelled": len(labelled_ids), **metrics}
    with create_private_directory(directory):
        _write_images(stored_run, predictor, list(scores_by_id), directory)
        write_json(directory / "cvat" / "labels.json", cvat.build_label_list(target.classes))
        write_json(directory / "selection.json", description)
        write_bytes(directory / "ranking.csv", _encode_ranking(scores_by_name))
    return Selection(directory.resolve(), list(scores_by_name), list(scores_by_name.values()), metrics)


def embed_run_images(run: StoredRun, predictor: Predictor, needs_all_layers: bool = True) -> CandidatePool:
    """The run's student gives the features too, unless it is not frozen and the run had a guide."""
    student = predictor.model
    assert isinstance(student, Segmenter)
    embedder = student
    if run.manifest.settings.guide.enabled and not get_student_net(student).backbone.frozen:
        embedder = create_guide(run.manifest, run.directory.path).move_to(predictor.device)
    features = None if needs_all_layers else open_cached_features(run, embedder)
    return embed_images(run.target, student, embedder, features)


def _encode_ranking(scores_by_name: Mapping[str, float]) -> bytes:
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(["rank", "image", "score"])
    for rank, (name, score) in enumerate(scores_by_name.items(), 1):
        # With "./" it is the same path, and no spreadsheet evaluates it as a formula.
        writer.writerow([rank, f"./{name}" if name.lstrip()[0] in "=+-@" else name, f"{score:.5f}"])
    return buffer.getvalue().encode()


def _copy_image(run: StoredRun, image_id: int, output_directory: Path) -> Path:
    """Copy the original, or the run's copy if that is gone, changed, over 8 bits deep or masked."""
    record = run.manifest.images[image_id]
    name = Path(record.name)
    original = Path(run.manifest.image_directory, name)
    if name.is_absolute() or ".." in name.parts:
        raise UserError(f"{run.directory.path}: damaged: the image name {name} leads out of its directory.")
    is_unchanged = original.is_file() and compute_file_digest(original) == record.digest
    if is_unchanged and not run.target.ignore_masks and not is_wide_image_file(original):
        write_bytes(output_directory / name, original.read_bytes())
        return name
    write_bytes(output_directory / name.with_suffix(".jpg"), run.target.images[image_id])
    return name.with_suffix(".jpg")


@torch.no_grad()
def _write_images(run: StoredRun, predictor: Predictor, image_ids: list[int], directory: Path) -> None:
    classes = run.manifest.classes
    student = predictor.model
    assert isinstance(student, Segmenter)
    features = open_cached_features(run, student)
    tiles: list[tuple[str, list[Image.Image]]] = []
    (directory / "cvat").mkdir()

    def write_masks() -> Iterator[tuple[str, np.ndarray]]:
        for image_id in image_ids:
            name = _copy_image(run, image_id, directory / "images")
            archive.write(directory / "images" / name, name)
            image = read_image(directory / "images" / name)
            if features:
                pixels = convert_to_tensor(image)[None]
                class_ids = student.predict_class_ids(pixels, features=features.read_batch(image_id))[0]
            else:
                class_ids = predictor.predict_class_ids(image)
            if ignore_mask := run.target.get_ignore_mask(image_id):
                class_ids = class_ids.masked_fill(ignore_mask.get_pixel_mask(get_image_size(image)), VOID)
            with open_atomic(directory / "masks" / name.with_suffix(".png")) as file:
                save_upright_mask(colourise_mask(class_ids, classes), file)
            if len(tiles) < _SHEET_IMAGE_COUNT:
                views = [image, draw_overlay(image, class_ids, classes)]
                thumbnails = [ImageOps.contain(view, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)) for view in views]
                tiles.append((f"{len(tiles) + 1}. {name.as_posix()}", thumbnails))
            yield name.as_posix(), class_ids.numpy()
            advance()

    with (
        zipfile.ZipFile(directory / "cvat" / "images.zip", "w") as archive,
        track_progress("Writing", len(image_ids)) as advance,
    ):
        write_bytes(
            directory / "cvat" / cvat.ANNOTATIONS_FILE, cvat.encode_annotations(write_masks(), classes)
        )
    sheet = draw_contact_sheet(tiles, _SHEET_COLUMN_COUNT, _THUMBNAIL_SIDE)
    sheet.save(directory / "contact-sheet.jpg", quality=90)
