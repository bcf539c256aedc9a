"""Scoring models against ground-truth masks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from PIL import Image
from torch import Tensor

from ucda.api.arguments import (
    ClassesSource,
    DeviceName,
    StrPath,
    create_dataset,
    format_parameter,
    isolate_call,
    resolve_classes,
)
from ucda.api.predictor import Predictor, load_model
from ucda.api.requirements import Requirements, list_shortfalls, parse_requirements
from ucda.api.scales import apply_scales
from ucda.common.data.classes import ClassSet, load_classes
from ucda.common.data.supervision import VOID
from ucda.common.errors import UserError
from ucda.common.parallel import FRAME_PREFETCH_COUNT, prefetch_results
from ucda.common.progress import track_progress
from ucda.server.method.confusion import FrameConfusionMatrix, compute_mean_iou
from ucda.server.report.evaluation_page import EvaluatedModel, Evaluation, write_evaluation_report

PathPair = tuple[Path, Path]
"""An image and its mask."""


@dataclass(frozen=True)
class Score:
    model: str
    """The model's path."""
    miou: float
    """0-100."""
    iou: dict[str, float | None]
    """Class → its IoU, 0-100; None for a class that is in no mask."""
    scale: float = 1
    """The factor by which the frames were rescaled for this model."""
    shortfalls: tuple[str, ...] = ()
    """A sentence for each requirement that the model does not meet."""


def evaluate_model(
    model: StrPath | Predictor,
    *,
    images: StrPath,
    labels: StrPath,
    encoding: StrPath,
    classes: ClassesSource,
    ignore_mask: StrPath | None = None,
    window: int | None = None,
    scale: float | None = None,
    requirements: Requirements = (),
    report_file: StrPath | None = None,
    device: DeviceName = "auto",
) -> Score:
    """Score a model on a labelled set, from one confusion matrix over all of its images.

    Args:
        model: Anything that `load_model` takes. It also describes `ignore_mask`, `window` and `device`.
        images: The directory of the images.
        labels: The directory of their masks, which have the same names.
        encoding: What the masks' values mean: a data set's name or a class file.
        classes: The classes to score.
        scale: The factor by which frames are rescaled for each source file or, if there is none, for each
            model. By default a source gets the scale that a run among the models selected for it.
        requirements: Minimum scores, as {"miou": 60, "person": 50} or ["miou=60"]. See `Score.shortfalls`.
        report_file: An HTML page to write, which compares the models.
    """
    (score,) = evaluate_models(
        [model],
        images=images,
        labels=labels,
        encoding=encoding,
        classes=classes,
        ignore_mask=ignore_mask,
        window=window,
        scale=scale,
        requirements=requirements,
        report_file=report_file,
        device=device,
    )
    return score


@isolate_call
def evaluate_models(
    models: Sequence[StrPath | Predictor],
    *,
    images: StrPath,
    labels: StrPath,
    encoding: StrPath,
    classes: ClassesSource,
    ignore_mask: StrPath | None = None,
    window: int | None = None,
    scale: float | None = None,
    requirements: Requirements = (),
    report_file: StrPath | None = None,
    device: DeviceName = "auto",
) -> list[Score]:
    """Score several models as `evaluate_model` does, and read each image only once."""
    if isinstance(models, str) or not models:
        raise UserError(f"models is {models!r}, expected a list of at least one model.")
    reported_classes = resolve_classes(classes)
    minimum_scores = parse_requirements(requirements, reported_classes)
    if report_file is not None and Path(report_file).suffix.lower() not in (".html", ".htm"):
        raise UserError(
            f"{format_parameter('report_file')} is {report_file}, expected a name that ends in .html."
        )
    scored_classes = reported_classes
    if reported_classes.scored_among:
        scored_classes = load_classes(reported_classes.scored_among)
    dataset = create_dataset(images, labels, encoding)
    read_pair = dataset.create_pair_reader(scored_classes)
    scaled_models = apply_scales(
        [
            load_model(model, classes=scored_classes, ignore_mask=ignore_mask, window=window, device=device)
            for model in models
        ],
        scale,
    )
    predictors = [predictor for predictor, _ in scaled_models]

    def read_example(pair: PathPair) -> tuple[tuple[Image.Image, Path], Tensor]:
        image, truth = read_pair(*pair)
        for predictor in predictors:
            predictor.check_image(pair[0], image)
            # For every model, so that all are scored on the same pixels.
            if mask := predictor.find_ignore_mask(pair[0]):
                truth = truth.masked_fill(mask.get_mask_for_image(image), VOID)
        return (image, pair[0]), truth

    def predict_example(predictor: Predictor, example: tuple[Image.Image, Path]) -> Tensor:
        return predictor.predict_class_ids(*example)

    predict_functions = [partial(predict_example, predictor) for predictor in predictors]
    confusions = count_confusions(dataset.pairs, read_example, predict_functions, scored_classes)
    scores = []
    for predictor, confusion in zip(predictors, confusions, strict=True):
        ious = {
            name: iou for name, iou in confusion.compute_iou().items() if name in reported_classes.classes
        }
        if all(iou is None for iou in ious.values()):
            raise dataset.make_all_void_error()
        rounded_ious = {name: iou and round(iou, 2) for name, iou in ious.items()}
        miou = round(compute_mean_iou(ious), 2)
        shortfalls = list_shortfalls(str(predictor.path), miou, rounded_ious, minimum_scores)
        scores.append(Score(str(predictor.path), miou, rounded_ious, predictor.scale, shortfalls))

    def predict_frame(frame_index: int) -> tuple[Image.Image, Tensor, list[Tensor]]:
        example, truth = read_example(dataset.pairs[frame_index])
        return example[0], truth, [predict(example) for predict in predict_functions]

    if report_file is not None:
        evaluation = Evaluation(
            [
                EvaluatedModel(predictor.path, scale_note, confusion)
                for (predictor, scale_note), confusion in zip(scaled_models, confusions, strict=True)
            ],
            [image_path.relative_to(dataset.images) for image_path, _ in dataset.pairs],
            scored_classes,
            reported_classes,
            minimum_scores,
            [shortfall for score in scores for shortfall in score.shortfalls],
        )
        write_evaluation_report(Path(report_file), evaluation, predict_frame)
    return scores


def count_confusions[Input](
    pairs: Sequence[PathPair],
    read_example: Callable[[PathPair], tuple[Input, Tensor]],
    predict_functions: Sequence[Callable[[Input], Tensor]],
    classes: ClassSet,
) -> list[FrameConfusionMatrix]:
    """`read_example` returns the input of each of `predict_functions`, and its ground-truth mask."""
    confusions = [FrameConfusionMatrix(classes) for _ in predict_functions]
    with track_progress("Scoring", len(pairs)) as advance:
        for model_input, truth in prefetch_results(read_example, pairs, FRAME_PREFETCH_COUNT):
            for predict_class_ids, confusion in zip(predict_functions, confusions, strict=True):
                confusion.add(truth, predict_class_ids(model_input))
            advance()
    return confusions
