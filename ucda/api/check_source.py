"""`ucda check` for a source file: that the model loads and runs, and what it predicts on a few images."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from math import ceil
from pathlib import Path

import torch
from PIL import Image

from ucda.api.arguments import DeviceName
from ucda.api.check_result import CheckResult, run_check
from ucda.api.predictor import Predictor, load_model
from ucda.clients.source_file import Source
from ucda.clients.teacher import predict_grid_logits
from ucda.common.atomic_io import open_atomic
from ucda.common.data.classes import ClassSet
from ucda.common.data.output_detection import CHECK_COMMENT, CHECK_PREFIX
from ucda.common.data.supervision import VOID
from ucda.common.errors import UserError, format_truncated_list
from ucda.common.models.device import select_device
from ucda.common.models.segmenter import IDENTITY_VIEW, Segmenter
from ucda.server.media.media_files import MediaFiles
from ucda.server.media.visualisation import draw_contact_sheet, draw_legend, draw_overlay, stack_vertically

_SAMPLE_IMAGE_COUNT = 6
_LONGEST_SIDE = 2048
_MAX_CLASS_FREQUENCY = 0.97


def check_source(
    path: Path, classes: ClassSet | None, images: Path | None, output_directory: Path, device_name: DeviceName
) -> Iterator[CheckResult]:
    try:
        source = Source.read(path)
        device = select_device(device_name)
        model = source.load_model().move_to(device)
        grey_image = torch.full((3, 96, 128), 128, dtype=torch.uint8)
        next(predict_grid_logits(model, model.match_classes(model.classes), [grey_image], [IDENTITY_VIEW]))
    except UserError as error:
        yield CheckResult("model", False, str(error))
        return
    role = "refines" if source.config.refines else "is a frozen teacher"
    description = f"'{source.config.name}' runs on {device.kind}, and {role}"
    yield CheckResult("model", True, "; ".join([description, *model.net.list_notes()]))
    classes_result = run_check("classes", partial(_check_classes, source, model, classes))
    yield classes_result
    if images and classes_result.is_ok:
        output_path = output_directory / f"{CHECK_PREFIX}{source.config.name}.jpg"
        yield run_check(
            "overlays",
            lambda: _write_overlays(
                load_model(path, classes=classes, device=device_name), images, output_path
            ),
        )


def _check_classes(source: Source, model: Segmenter, classes: ClassSet | None) -> str:
    if classes is None:
        return f"{len(model.classes)} of its own; give --classes to match them to a run's"
    return source.match_classes(model, classes).describe_matching(model.classes, classes)


def _read_sample_images(images: Path) -> Iterator[tuple[Path, Image.Image]]:
    media = MediaFiles.find(images)
    names = media.names[:: ceil(len(media.names) / _SAMPLE_IMAGE_COUNT)]
    white_level = media.find_white_level()
    for name in names:
        frames = islice(media.read_frames(name, 1, white_level), _SAMPLE_IMAGE_COUNT // len(names))
        yield from ((name, image) for _, image in frames)


def _write_overlays(predictor: Predictor, images: Path, output_path: Path) -> str:
    classes = predictor.classes
    tiles = []
    frequency_sums = torch.zeros(VOID + 1)
    for name, image in _read_sample_images(images):
        image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))  # as in a run
        class_ids = predictor.predict_class_ids(image)
        frequency_sums += class_ids.flatten().bincount(minlength=VOID + 1) / class_ids.numel()
        tiles.append((name.as_posix(), [image, draw_overlay(image, class_ids, classes)]))
    frequencies = (frequency_sums / frequency_sums.sum())[: len(classes)]
    predicted_ids = [
        class_id for class_id in frequencies.argsort(descending=True).tolist() if frequencies[class_id]
    ]
    sheet = draw_contact_sheet(tiles, 2, 420)
    sheet = stack_vertically(sheet, draw_legend(classes, predicted_ids, sheet.width))
    with open_atomic(output_path) as file:
        sheet.save(file, "JPEG", quality=90, comment=CHECK_COMMENT)
    descriptions = [f"{classes.classes[class_id]} {frequencies[class_id]:.0%}" for class_id in predicted_ids]
    description = format_truncated_list(descriptions, 6) or "nothing"
    if len(predicted_ids) < 2 or (len(classes) > 2 and frequencies.max() > _MAX_CLASS_FREQUENCY):
        raise UserError(
            f"The model predicts {description} in {output_path}. Check [preprocessing] and the weights."
        )
    return (
        f"it predicts {description}. "
        f"Look at {output_path}: do the colours follow the objects, and match the legend?"
    )
