"""Detects the format of a checkpoint, and generates a draft source file for it."""

import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w
import torch
import torchvision
from torch import Tensor

from ucda.clients.loaders import ModelSpec, deeplabv2, segformer
from ucda.clients.loaders import smp as smp_loader
from ucda.clients.loaders import torchvision as torchvision_loader
from ucda.clients.loaders.onnx import OnnxNet
from ucda.clients.loaders.training_checkpoints import is_training_only, list_prefixes, strip_prefix
from ucda.common.errors import UserError, import_optional
from ucda.common.models.checkpoints import read_checkpoint, read_state_dict
from ucda.common.models.onnx_model import CLASS_SET_KEY
from ucda.common.models.serialisation import CONFIG_FILE
from ucda.common.protocol.messages import derive_owner_name

_CLASS_SET_BY_OUTPUT_COUNT = {19: "cityscapes19", 16: "cityscapes16", 13: "cityscapes13", 11: "camvid11"}


def draft_source_file(path: Path) -> str:
    """Return a TOML source file for the checkpoint at `path`, with comments on the values to confirm."""
    if path.suffix == ".safetensors" and (path.parent / CONFIG_FILE).is_file():
        path = path.parent
    comments = ["Confirm the classes and the preprocessing with: ucda check THIS_FILE --images DIR"]
    if path.is_dir():
        model_table, output_count = _detect_directory_format(path)
    elif path.suffix.lower() == ".onnx":
        model_table, output_count = _inspect_onnx_model(path, comments)
    else:
        model_table, output_count = _detect_checkpoint_format(path, comments)
    if output_count > 1 and "activation" not in model_table:
        comments.append('If the outputs were trained as independent sigmoids, add activation = "sigmoid".')
    if output_count == 1:
        model_table["classes"] = ["other", "class 1"]
        comments.append("`classes` is a guess: one output is a binary model. Put its class's name second.")
    elif output_count and "classes" not in model_table:
        placeholder_names = [f"class {index}" for index in range(output_count)]
        model_table["classes"] = _CLASS_SET_BY_OUTPUT_COUNT.get(output_count, placeholder_names)
        comments.append(f"`classes` is a guess from the {output_count} outputs. List their names in order.")
    if model_table["loader"] == "python":
        comments.append(
            "No loader matches these tensors. Write model.py, whose build() returns the torch.nn.Module."
        )
    owner_name = derive_owner_name(path.resolve().stem) or "model"
    model_table = {"loader": model_table["loader"], "weights": str(path.resolve())} | model_table
    header = "".join(f"# {comment}\n" for comment in comments)
    return header + tomli_w.dumps({"name": owner_name, "model": model_table})


def _detect_directory_format(directory: Path) -> tuple[dict[str, Any], int]:
    """Return the [model] table, and the output count if the class names are unknown (otherwise 0)."""
    try:
        config = dict(json.loads((directory / CONFIG_FILE).read_bytes()))
    except (ValueError, TypeError):
        raise UserError(f"{directory / CONFIG_FILE}: not a model's JSON config.") from None
    if "_model_class" in config:
        activation = {"activation": "sigmoid"} if config.get("activation") == "sigmoid" else {}
        return {"loader": "smp"} | activation, config.get("classes", 0)
    if "model_type" in config:
        class_names = config.get("id2label", {"0": "LABEL_0", "1": "LABEL_1"})
        has_placeholder_names = class_names.get("0") == "LABEL_0"
        return {"loader": "transformers"}, len(class_names) if has_placeholder_names else 0
    return {"loader": "ucda"}, 0


def _inspect_onnx_model(path: Path, comments: list[str]) -> tuple[dict[str, Any], int]:
    net = OnnxNet(path)
    model_table: dict[str, Any] = {"loader": "onnx"}
    if class_set_json := net.session.get_modelmeta().custom_metadata_map.get(CLASS_SET_KEY):
        model_table["classes"] = json.loads(class_set_json)["classes"]
    outputs, _ = net.run_test_image()
    channel_counts = [tensor.shape[1] for tensor in outputs.values() if tensor.ndim == 4 and len(outputs) > 1]
    try:
        output_count = net.inspect_outputs(
            ModelSpec(loader="onnx", weights=path.name), max(channel_counts, default=None)
        )
    except UserError as error:
        comments.append(f"Add `classes`. Also, {error}")
        return model_table, 0
    comments += [f"{note[0].upper()}{note[1:]}." for note in net.list_notes()]
    if not output_count and "classes" not in model_table:
        comments.append("Add `classes`, with the name of each class id from 0.")
    return model_table | ({"activation": "sigmoid"} if net.has_sigmoid_outputs else {}), output_count


def _detect_checkpoint_format(path: Path, comments: list[str]) -> tuple[dict[str, Any], int]:
    """Return the [model] table and the output count, and add to `comments` what the weights cannot tell."""
    state_dict = read_state_dict(path)
    loaders = (deeplabv2, segformer, smp_loader, torchvision_loader)
    prefixes = list_prefixes(state_dict, "|".join(loader.ANCHOR_KEY for loader in loaders)) or [""]
    model_table, output_count = _detect_architecture(strip_prefix(state_dict, prefixes[0]), path, comments)
    if len(prefixes) > 1:
        model_table["prefix"] = prefixes[0]
        comments.append(f"`prefix` is a guess. The file holds a model under each of {prefixes}.")
    if guessed_keys := [
        key for key in ("output_stride", "atrous_rates", "branches", "options") if key in model_table
    ]:
        comments.append(
            f"The weights cannot tell {' or '.join(guessed_keys)}. These are the library's defaults: "
            "write what training used."
        )
    return model_table, output_count


def _detect_architecture(
    state_dict: Mapping[str, Tensor], path: Path, comments: list[str]
) -> tuple[dict[str, Any], int]:
    def count_outputs(pattern: str) -> int:
        """Return the length of the last tensor whose name matches `pattern`, or 0 if none does."""
        return next(
            (len(state_dict[name]) for name in reversed([*state_dict]) if re.search(pattern, name)), 0
        )

    head_name = deeplabv2.find_head_name(state_dict)
    if output_count := count_outputs(rf"^{head_name}\.0\.bias"):
        return {"loader": "deeplabv2", "branches": deeplabv2.count_default_branches(head_name)}, output_count
    if segformer.detect_family(state_dict) and (
        output_count := count_outputs(r"decode_head\.(linear_pred|conv_seg)\.bias")
    ):
        return {"loader": "segformer"} | _read_class_names(path), output_count
    output_count = count_outputs(r"^classifier\..*bias")
    if output_count and (architecture := _detect_torchvision_architecture(state_dict, output_count)):
        model_table: dict[str, Any] = {"loader": "torchvision", "architecture": architecture}
        if "resnet" in architecture:
            model_table["output_stride"] = 8
        if "deeplabv3" in architecture:
            model_table["atrous_rates"] = [12, 24, 36]
        return model_table, output_count
    output_count = count_outputs(r"^segmentation_head\.0\.bias")
    if output_count and (matches := _list_smp_architectures(state_dict, output_count)):
        (architecture, encoder), *other_matches = matches
        if other_matches:
            comments.append(f"The same shapes also fit these architectures and encoders: {other_matches}.")
        defaults = smp_loader.get_default_arguments(architecture)
        unshaped_settings = {
            key: defaults[name] for key, name in smp_loader.ARGUMENTS_BY_KEY.items() if name in defaults
        }
        if "decoder_interpolation" in defaults:
            unshaped_settings["options"] = {"decoder_interpolation": defaults["decoder_interpolation"]}
        return {
            "loader": "smp",
            "architecture": architecture,
            "encoder": encoder,
        } | unshaped_settings, output_count
    kernels = [
        tensor for key, tensor in state_dict.items() if tensor.ndim in (2, 4) and not is_training_only(key)
    ]
    if not kernels or kernels[-1].ndim == 2 or len(kernels[-1]) > 255:
        raise UserError(f"{path}: looks like a backbone or a classifier, with no segmentation head.")
    return {"loader": "python", "function": "model:build"}, len(kernels[-1])


def _read_class_names(path: Path) -> dict[str, list[str]]:
    """Return the `classes` entry of [model] from an mmsegmentation checkpoint's metadata, if it has one."""
    match read_checkpoint(path).get("meta"):
        case {"CLASSES": [*names]} | {"dataset_meta": {"classes": [*names]}}:
            return {"classes": list(map(str, names))}
    return {}


def _get_tensor_shapes(state_dict: Mapping[str, Tensor], prefix: str = "") -> dict[str, torch.Size]:
    """Return the shapes of the tensors under `prefix`, except auxiliary heads and batch norm counters."""
    return {
        name.removeprefix(prefix): tensor.shape
        for name, tensor in state_dict.items()
        if name.startswith(prefix) and not is_training_only(name) and not name.endswith("num_batches_tracked")
    }


def _detect_torchvision_architecture(state_dict: Mapping[str, Tensor], output_count: int) -> str | None:
    """Return the name of the torchvision model whose tensor shapes match `state_dict`, or None."""
    for architecture in torchvision.models.list_models(torchvision.models.segmentation):
        with torch.device("meta"):
            model = torchvision.models.get_model(
                architecture, weights_backbone=None, num_classes=output_count
            )
        if _get_tensor_shapes(model.state_dict()) == _get_tensor_shapes(state_dict):
            return str(architecture)
    return None


def _list_smp_architectures(state_dict: Mapping[str, Tensor], output_count: int) -> list[tuple[str, str]]:
    """Return each smp architecture and encoder whose tensor shapes match `state_dict`."""
    matches = []
    smp = import_optional("segmentation_models_pytorch", "smp")
    for encoder_name in smp.encoders.get_encoder_names():
        # Some encoders cannot be built on the meta device, and some decoders reject some encoders.
        with suppress(Exception), torch.device("meta"), warnings.catch_warnings(action="ignore"):
            encoder = smp.encoders.get_encoder(encoder_name)
            if _get_tensor_shapes(encoder.state_dict()) != _get_tensor_shapes(state_dict, "encoder."):
                continue
            for architecture in smp.MODEL_ARCHITECTURES_MAPPING:
                with suppress(Exception):
                    model = smp.create_model(architecture, encoder_name, None, classes=output_count)
                    if _get_tensor_shapes(model.state_dict()) == _get_tensor_shapes(state_dict):
                        matches.append((architecture, encoder_name))
    return matches
