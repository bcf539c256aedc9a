"""Builds a Segmenter from a source file's [model] table. Each loader module defines `load_segmenter`."""

from importlib import import_module
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from ucda.common.config import Config, TypedPath, match_choice
from ucda.common.data.class_map import NO_CLASS
from ucda.common.data.classes import ClassSet, load_classes
from ucda.common.errors import UserError, format_suggestion
from ucda.common.models.segmenter import Net, Preprocessing, Segmenter

_COMMON_KEYS = {"loader", "weights", "classes"}
_OPAQUE_KEYS = {"activation", "output", "output_layout", "fit"}
_DILATION_KEYS = {"output_stride", "atrous_rates"}
# The other keys of [model] that each loader reads.
LOADER_KEYS = {
    "deeplabv2": {"activation", "prefix", "branches"},
    "onnx": _OPAQUE_KEYS,
    "python": {*_OPAQUE_KEYS, "prefix", "function", "code", "multiple", "input_size"},
    "segformer": {"activation", "prefix"},
    "smp": {*_DILATION_KEYS, "activation", "prefix", "architecture", "encoder", "options"},
    "torchvision": {*_DILATION_KEYS, "activation", "prefix", "architecture"},
    "transformers": {"activation", "fit"},
    "ucda": set(),
}


class ModelSpec(Config):
    """The [model] table of a source file."""

    loader: str
    weights: TypedPath = ""
    """A file or directory, relative to the source file. `transformers` also accepts a hub repository id."""
    architecture: str | None = None
    """The name under which the model's library builds the architecture."""
    encoder: str | None = None
    branches: int | None = Field(None, ge=1, le=4)
    """The number of DeepLab-V2's dilated classifiers that are summed."""
    function: str | None = None
    """The function that returns the model, as `module:function`."""
    code: TypedPath = "."
    """The directory that contains the module of `function`, unless that module is installed."""
    multiple: int = Field(32, ge=1, le=256)
    """The input height and width are padded to a multiple of this value."""
    classes: TypedPath | list[str] | None = None
    """The name of a class set, the path of a class file, or the class names in output order."""
    prefix: str | None = None
    """The prefix of the model's tensors, in a checkpoint that holds several models."""
    output_stride: Literal[8, 16, 32] | None = None
    """The stride of a dilated encoder's last features. The tensors' shapes do not depend on it."""
    atrous_rates: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None
    options: dict[str, Any] = Field(default_factory=dict)
    """Further arguments of smp's model class."""
    activation: Literal["softmax", "sigmoid"] | None = None
    """The function that the outputs were trained under."""
    output: str | int | tuple[str | int, str | int] | None = None
    """The name or index of the main output, or those of a query model's class logits and masks."""
    output_layout: Literal["NCHW", "NHWC"] | None = None
    input_size: tuple[PositiveInt, PositiveInt] | None = None
    """The (height, width) of a model that accepts only one input size."""
    fit: Literal["resize", "tile"] | None = None
    """How a frame is fitted to a model with one input size."""

    @field_validator("loader")
    @classmethod
    def _match_loader(cls, loader: str) -> str:
        return str(match_choice(loader, LOADER_KEYS))

    @property
    def output_names(self) -> list[str]:
        if self.output is None:
            return []
        return list(map(str, self.output if isinstance(self.output, tuple) else [self.output]))

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.loader not in LOADER_KEYS:
            suggestion = format_suggestion(self.loader, LOADER_KEYS)
            raise ValueError(f"`loader` is one of {', '.join(LOADER_KEYS)}; got '{self.loader}'.{suggestion}")
        unused_keys = sorted(self.model_fields_set - _COMMON_KEYS - LOADER_KEYS[self.loader])
        if unused_keys:
            raise ValueError(f"the '{self.loader}' loader does not read `{unused_keys[0]}`. Remove it.")
        required_key = "function" if self.loader == "python" else "weights"
        if not getattr(self, required_key):
            raise ValueError(f"the '{self.loader}' loader requires `{required_key}`.")
        return self

    def count_declared_classes(self, base_directory: Path) -> int | None:
        if isinstance(self.classes, str):
            return len(load_classes(self.classes, base_directory))
        return len(self.classes) if self.classes else None

    def load_declared_classes(self, base_directory: Path, net: Net, output_count: int) -> ClassSet:
        """Load the class set that `classes` declares, and tell `net` how its outputs map to it.

        Sigmoid outputs have one more class, for where none fires. It is the first name, if that is listed.
        """
        if self.classes is None:
            raise UserError(f"the '{self.loader}' loader requires `classes` under [model].")
        if isinstance(self.classes, str):
            table = load_classes(self.classes, base_directory).model_dump()
        else:
            table = {"classes": self.classes}
        names = list(table["classes"])
        if net.has_sigmoid_outputs is None:
            net.has_sigmoid_outputs = self.activation == "sigmoid" or output_count == 1
        if net.has_sigmoid_outputs and len(names) == output_count:
            net.background_channel = 0 if output_count == 1 else output_count
            names.insert(net.background_channel, "background" if output_count == 1 else NO_CLASS)
        elif net.has_sigmoid_outputs and len(names) == output_count + 1:
            net.background_channel = 0
        elif len(names) != output_count:
            hint = "List one name for each output, in order."
            if output_count == 1:
                hint = 'One output is a binary model: write classes = ["other", "road"], its class second.'
            elif len(names) == output_count + 1:
                hint += ' For sigmoids, with the background named first, add activation = "sigmoid".'
            raise UserError(
                f"`classes` has {len(names)} names, but {self.weights or self.function} predicts "
                f"{output_count}. {hint}"
            )
        return ClassSet.parse(table | {"classes": names}, "model")


def load_segmenter(spec: ModelSpec, preprocessing: Preprocessing, base_directory: Path) -> Segmenter:
    """Load the model that `spec` describes, resolving relative paths against `base_directory`."""
    # Imported on demand: an owner installs only its own model's library.
    return import_module(f"{__name__}.{spec.loader}").load_segmenter(spec, preprocessing, base_directory)
