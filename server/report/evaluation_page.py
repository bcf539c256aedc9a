"""The report of `evaluate`, which compares models on the same labelled frames."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from os.path import commonpath
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from ucda.common.atomic_io import write_secret
from ucda.common.data.classes import ClassSet
from ucda.common.data.supervision import VOID
from ucda.server.method.confusion import FrameConfusionMatrix
from ucda.server.method.intervals import Estimate, estimate_from_frames
from ucda.server.report.confusion_table import ConfusionTable, build_confusion_table
from ucda.server.report.gallery_frame import TRUTH_LAYER_TITLE, GalleryFrame, encode_layer, encode_photo
from ucda.server.report.rendering import map_names_to_colours, render_page

_WORST_FRAME_COUNT = 8
_MAX_GROUPS = 100

FramePredictor = Callable[[int], tuple[Image.Image, Tensor, list[Tensor]]]
"""Takes a frame's index, and returns its image, its true mask and each model's mask."""


@dataclass(frozen=True)
class EvaluatedModel:
    path: Path
    scale_note: str | None
    confusion: FrameConfusionMatrix


@dataclass(frozen=True)
class Evaluation:
    models: Sequence[EvaluatedModel]
    frame_names: Sequence[Path]
    """Relative to the image directory."""
    scored_classes: ClassSet
    reported_classes: ClassSet
    """Those of `scored_classes` that the mIoU is the mean of."""
    minimum_scores: Mapping[str, float]
    shortfalls: Sequence[str]


@dataclass(frozen=True)
class _Group:
    name: str
    frame_count: int
    estimates: list[Estimate]


def write_evaluation_report(path: Path, evaluation: Evaluation, predict_frame: FramePredictor) -> None:
    """The file holds frames, so only its owner can read it."""
    models = evaluation.models
    classes = evaluation.scored_classes
    class_names = [name for name in classes.classes if name in evaluation.reported_classes.classes]
    class_ids = list(map(classes.classes.index, class_names))
    titles = _list_titles([model.path for model in models])
    overlaps = torch.stack([model.confusion.compute_frame_overlaps()[..., class_ids] for model in models])

    def estimate_models(frame_indices: Sequence[int]) -> list[Estimate]:
        return [
            estimate_from_frames(title, model_overlaps[list(frame_indices)], class_names)
            for title, model_overlaps in zip(titles, overlaps, strict=True)
        ]

    intersections, unions, areas = overlaps.unbind(2)
    frame_miou = (100 * intersections / unions).where(areas > 0, torch.nan).nanmean(2)
    scored_indices = areas[0].any(1).nonzero().flatten().tolist()

    def render_frame(index: int) -> GalleryFrame:
        image, truth, masks = predict_frame(index)
        layers = zip([*titles, TRUTH_LAYER_TITLE], [*masks, truth], strict=True)
        scores = ", ".join(
            f"{title} {miou:.1f}" for title, miou in zip(titles, frame_miou[:, index], strict=True)
        )
        caption = f"{evaluation.frame_names[index].as_posix()}: {scores}"
        return GalleryFrame(
            caption, encode_photo(image), {title: encode_layer(mask, classes) for title, mask in layers}
        )

    colours = map_names_to_colours(classes.classes, classes)
    page = render_page(
        "report/evaluation.html",
        models=[
            {"title": title, "description": ", ".join(filter(None, [str(model.path), model.scale_note]))}
            for title, model in zip(titles, models, strict=True)
        ],
        frame_count=len(evaluation.frame_names),
        requirements=[
            f"{name} is at least {minimum:g}." for name, minimum in evaluation.minimum_scores.items()
        ],
        shortfalls=evaluation.shortfalls,
        classes={name: colours[name] for name in class_names},
        estimates=estimate_models(scored_indices),
        groups=[
            _Group(name, len(indices), estimate_models(indices))
            for name, indices in _group_by_subdirectory(evaluation.frame_names, scored_indices).items()
        ],
        confusions={
            title: _build_table(model.confusion) for title, model in zip(titles, models, strict=True)
        },
        frames=list(map(render_frame, _select_worst_frames(frame_miou, len(scored_indices)))),
        truth_layer=TRUTH_LAYER_TITLE,
    )
    write_secret(path, page)


def _list_titles(paths: Sequence[Path]) -> list[str]:
    """Return each path's name, with its number where names repeat or collide with a gallery layer."""
    names = [path.resolve().name for path in paths]
    reserved_names = [*names, "Image", TRUTH_LAYER_TITLE]
    return [
        name if reserved_names.count(name) == 1 else f"{name} ({number})"
        for number, name in enumerate(names, 1)
    ]


def _group_by_subdirectory(frame_names: Sequence[Path], indices: Sequence[int]) -> dict[str, list[int]]:
    """Group by the first level of directories at which the frames differ, and keep the largest groups."""
    depth = len(Path(commonpath([name.parent for name in frame_names])).parts)
    groups = defaultdict(list)
    for index in indices:
        groups[Path(*frame_names[index].parent.parts[: depth + 1]).as_posix()].append(index)
    return dict(sorted(sorted(groups.items(), key=lambda item: -len(item[1]))[:_MAX_GROUPS]))


def _build_table(confusion: FrameConfusionMatrix) -> ConfusionTable:
    class_count = len(confusion.classes)
    counts = confusion.counts[:class_count, [*range(class_count), VOID]]
    return build_confusion_table(counts.tolist(), [*confusion.classes, "no prediction"])


def _select_worst_frames(frame_miou: Tensor, scored_count: int) -> list[int]:
    """Take each model's worst frame in turn. `frame_miou` (models, frames) is NaN for an all-void mask."""
    rankings = frame_miou.argsort(dim=1, stable=True)[:, : min(scored_count, _WORST_FRAME_COUNT)]
    return list(dict.fromkeys(chain.from_iterable(rankings.T.tolist())))[:_WORST_FRAME_COUNT]
