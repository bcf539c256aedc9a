"""Saving and loading ucda's model directories, which contain config.json and model.safetensors."""

from pathlib import Path

from pydantic import Field

from ucda.common.atomic_io import read_versioned_json, write_json
from ucda.common.config import Config
from ucda.common.data.classes import ClassSet
from ucda.common.models.checkpoints import load_weights, save_weights
from ucda.common.models.segmenter import Preprocessing, Segmenter
from ucda.common.models.student import DEFAULT_CONTEXT_STRIDE, Architecture

FORMAT = 1
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
_ARCHITECTURE_FIELDS = {
    "backbone",
    "width",
    "frozen",
    "adapters",
    "tiles",
    "edge_filter",
    "context",
    "context_stride",
}


class ModelConfig(Config):
    """The schema of config.json."""

    format: int = FORMAT
    backbone: str
    width: int
    frozen: bool = False
    adapters: int = 0
    tiles: int = 1
    edge_filter: bool = False
    context: str | None = None
    context_stride: int = Field(
        DEFAULT_CONTEXT_STRIDE, exclude_if=lambda stride: stride == DEFAULT_CONTEXT_STRIDE
    )
    classes: ClassSet
    preprocessing: Preprocessing


def save_model(model: Segmenter, architecture: Architecture, model_directory: Path) -> None:
    architecture_fields = architecture.model_dump(include=_ARCHITECTURE_FIELDS)
    config = ModelConfig(**architecture_fields, classes=model.classes, preprocessing=model.preprocessing)
    save_weights(model.net, model_directory / WEIGHTS_FILE)
    write_json(model_directory / CONFIG_FILE, config.model_dump(mode="json", exclude_none=True))


def read_model_config(model_directory: Path) -> ModelConfig:
    return ModelConfig.parse(
        read_versioned_json(model_directory / CONFIG_FILE, FORMAT), model_directory / CONFIG_FILE
    )


def read_architecture(model_directory: Path) -> Architecture:
    return Architecture(
        **read_model_config(model_directory).model_dump(include=_ARCHITECTURE_FIELDS), pretrained=False
    )


def load_model(model_directory: Path) -> Segmenter:
    config = read_model_config(model_directory)
    architecture = read_architecture(model_directory)
    net = architecture.attach_head(
        architecture.create_backbone(), architecture.create_context(), len(config.classes)
    )
    load_weights(net, model_directory / WEIGHTS_FILE)
    return Segmenter(net, config.classes, config.preprocessing).eval()
