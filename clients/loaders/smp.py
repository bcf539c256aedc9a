"""Loads a segmentation_models.pytorch model from a `save_pretrained` directory or a state dict."""

import inspect
import json
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ucda.clients.loaders import ModelSpec
from ucda.clients.loaders.base import get_head_tensor
from ucda.clients.loaders.training_checkpoints import drop_training_tensors, read_model_tensors
from ucda.common.config import match_choice
from ucda.common.errors import UserError, get_first_line, import_optional
from ucda.common.models.checkpoints import load_state_dict, read_state_dict
from ucda.common.models.segmenter import Net, Preprocessing, Segmenter
from ucda.common.models.serialisation import CONFIG_FILE, WEIGHTS_FILE

ANCHOR_KEY = r"segmentation_head\.0\.bias"
ARGUMENTS_BY_KEY = {"output_stride": "encoder_output_stride", "atrous_rates": "decoder_atrous_rates"}


class SmpNet(Net):
    backbone_prefix = "encoder."
    align_corners = True

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.size_multiple = model.encoder.output_stride
        # `forward` must return the logits from before the head's upsampling and any softmax.
        for name, layer in list(model.segmentation_head.named_children()):
            if isinstance(layer, nn.Upsample) or type(layer).__name__ == "Activation":
                setattr(model.segmentation_head, name, nn.Identity())

    @property
    def native(self) -> nn.Module:
        return self.model

    def list_notes(self) -> list[str]:
        is_dilated = self.size_multiple < 32 and len(self.model.encoder.out_channels) > 5
        return super().list_notes() + ([f"its output stride is {self.size_multiple}"] if is_dilated else [])

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(images)
        return output[0] if isinstance(output, tuple) else output


def get_default_arguments(architecture: str) -> dict[str, Any]:
    """Return the defaults of the model class's arguments, or none if smp has no such architecture."""
    smp = import_optional("segmentation_models_pytorch", "smp")
    model_class = smp.MODEL_ARCHITECTURES_MAPPING.get(architecture.lower())
    parameters = inspect.signature(model_class).parameters.values() if model_class else []
    return {parameter.name: parameter.default for parameter in parameters}


def _build_declared_arguments(spec: ModelSpec, architecture: str) -> dict[str, Any]:
    """Return the declared arguments of the model class that differ from its defaults."""
    defaults = get_default_arguments(architecture)
    if "encoder_output_stride" in defaults and not spec.output_stride:
        raise UserError(
            f"the weights of {architecture} do not tell the output stride that it was trained at. Write "
            f"output_stride = {defaults['encoder_output_stride']} under [model] if that was smp's default."
        )
    arguments = {
        argument: getattr(spec, key) for key, argument in ARGUMENTS_BY_KEY.items() if getattr(spec, key)
    } | spec.options
    if unknown_names := [name for name in arguments if defaults and name not in defaults]:
        raise UserError(f"smp's {architecture} has no argument `{unknown_names[0]}`. Remove it from [model].")
    return {name: value for name, value in arguments.items() if value != defaults.get(name)}


def load_segmenter(spec: ModelSpec, preprocessing: Preprocessing, base_directory: Path) -> Segmenter:
    smp = import_optional("segmentation_models_pytorch", "smp")
    model_path = base_directory / spec.weights
    config_path = model_path / CONFIG_FILE
    if spec.architecture and spec.encoder and not config_path.is_file():
        weights_path = model_path / WEIGHTS_FILE if model_path.is_dir() else model_path
        state_dict = read_model_tensors(weights_path, ANCHOR_KEY, spec.prefix)
        output_count = len(get_head_tensor(state_dict, "segmentation_head.0.bias", weights_path))
        architecture = spec.architecture.strip()
        encoder = match_choice(spec.encoder, smp.encoders.get_encoder_names())
        config = {"_model_class": architecture, "encoder_name": encoder, "classes": output_count}
        config_json = json.dumps(config | _build_declared_arguments(spec, architecture))
    elif config_path.is_file():
        if unread_keys := sorted(spec.model_fields_set & {*ARGUMENTS_BY_KEY, "options", "prefix"}):
            raise UserError(f"{config_path} describes the model. Remove `{unread_keys[0]}` from [model].")
        weights_path = model_path / WEIGHTS_FILE
        state_dict = read_state_dict(weights_path)
        config_json = config_path.read_text("utf-8", "replace")
    elif not model_path.exists():
        raise UserError(f"{model_path}: no such weights file or directory. Check the path.")
    else:
        raise UserError(
            f"{model_path}: holds no {CONFIG_FILE}. Set `weights` to the directory that smp's "
            "`save_pretrained` wrote, or to a state dict with `architecture` and `encoder`."
        )
    try:
        config = json.loads(config_json)
        # The checkpoint replaces the encoder's weights, so none are downloaded.
        model = smp.create_model(config.pop("_model_class"), **config | {"encoder_weights": None})
    except (ValueError, KeyError, TypeError, RuntimeError) as error:
        raise UserError(
            f"{model_path}: invalid smp model configuration ({get_first_line(error)[:80]})."
        ) from error
    load_state_dict(model, drop_training_tensors(state_dict, model.state_dict()), weights_path)
    net = SmpNet(model)
    if config.get("activation") == "sigmoid" and not spec.activation:
        net.has_sigmoid_outputs = True
    classes = spec.load_declared_classes(base_directory, net, config["classes"])
    net.code_digest = json.dumps(json.loads(config_json), sort_keys=True)
    return Segmenter(net, classes, preprocessing)
