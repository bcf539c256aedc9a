"""Loads a model directory written by ucda, which includes the model's classes and preprocessing."""

from pathlib import Path

from ucda.clients.loaders import ModelSpec
from ucda.common.errors import UserError
from ucda.common.models.segmenter import Preprocessing, Segmenter
from ucda.common.models.serialisation import CONFIG_FILE, load_model


def load_segmenter(spec: ModelSpec, preprocessing: Preprocessing, base_directory: Path) -> Segmenter:
    model_directory = base_directory / spec.weights
    if not (model_directory / CONFIG_FILE).is_file():
        raise UserError(
            f"{model_directory}: holds no {CONFIG_FILE}. Set `weights` to a model directory, "
            "such as RUN/model."
        )
    model = load_model(model_directory)
    classes = (
        spec.load_declared_classes(base_directory, model.net, len(model.classes))
        if spec.classes
        else model.classes
    )
    return Segmenter(model.net, classes, preprocessing.apply_defaults(model.preprocessing.model_dump()))
