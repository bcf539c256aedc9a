"""Loads the torch.nn.Module that a function in the owner's code returns."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ucda.clients.loaders import ModelSpec
from ucda.clients.loaders.opaque import OpaqueNet
from ucda.clients.loaders.owner_code import OwnerCode, get_owner_code
from ucda.clients.loaders.training_checkpoints import (
    drop_training_tensors,
    is_training_only,
    unwrap_state_dict,
)
from ucda.common.errors import UserError, get_first_line
from ucda.common.models.checkpoints import load_state_dict, read_state_dict
from ucda.common.models.segmenter import Preprocessing, Segmenter


class OwnerCodeNet(OpaqueNet):
    def __init__(self, model: nn.Module, size_multiple: int, code: OwnerCode) -> None:
        super().__init__()
        self.model = model
        self.size_multiple = size_multiple
        self._code = code
        children = dict(model.named_children())
        # If no child is recognised as the backbone, all parameters use the backbone's lower learning rate.
        self.backbone_prefix = next((f"{name}." for name in ("backbone", "encoder") if name in children), "")

    @property
    def native(self) -> nn.Module:
        return self.model

    def run_model(self, images: Tensor) -> Any:
        with self._code.activate_modules():  # `forward` may also import modules
            return self.model(images.contiguous())


def _load_weights(model: nn.Module, path: Path, prefix: str | None) -> list[Tensor]:
    """Load the checkpoint, and return the model's training-only tensors for which it has no values."""
    expected = model.state_dict()
    state_dict = read_state_dict(path)
    anchor_key = max((key for key in expected if not is_training_only(key)), key=len, default="")
    state_dict = drop_training_tensors(
        unwrap_state_dict(state_dict, re.escape(anchor_key), prefix, path), expected
    )
    unloaded = {
        key: tensor
        for key, tensor in expected.items()
        if is_training_only(key)
        and tensor.is_floating_point()
        and (key not in state_dict or state_dict[key].shape != tensor.shape)
    }
    load_state_dict(
        model, state_dict | {key: torch.zeros_like(tensor) for key, tensor in unloaded.items()}, path
    )
    return list(unloaded.values())


def _require_unused(net: OwnerCodeNet, tensors: list[Tensor], weights_name: str) -> None:
    """A name does not prove that inference skips a tensor. NaN in it that misses the output does."""
    for tensor in tensors:
        tensor.fill_(torch.nan)
    if not net.predicts_finite_logits():
        raise UserError(
            f"{weights_name}: lacks a fitting auxiliary head, on which the model's output depends. "
            "Use the checkpoint of this architecture, or choose another `output`."
        )
    for tensor in tensors:
        tensor.zero_()


def load_segmenter(spec: ModelSpec, preprocessing: Preprocessing, base_directory: Path) -> Segmenter:
    module_name, _, function_name = str(spec.function).partition(":")
    if not function_name:
        raise UserError(f"`function` is '{spec.function}', expected the form 'module:function'.")
    try:
        code_directory = (base_directory / spec.code).resolve()
        code = get_owner_code(code_directory, module_name.removesuffix(".py"), function_name)
        model = code.call_function()
    except Exception as error:  # the owner's code may raise any exception
        raise UserError(f"{spec.function} failed: {type(error).__name__}: {get_first_line(error)}") from error
    if not isinstance(model, nn.Module):
        raise UserError(f"{spec.function} returned a {type(model).__name__}, not a torch.nn.Module.")
    net = OwnerCodeNet(model.float().cpu().requires_grad_(), spec.multiple, code)
    unloaded_tensors = (
        _load_weights(model, base_directory / spec.weights, spec.prefix) if spec.weights else []
    )
    net.fixed_size = spec.input_size
    output_count = net.inspect_outputs(spec, spec.count_declared_classes(base_directory))
    if net.returns_class_ids:
        raise UserError(
            f"{spec.function} returns class ids, which cannot be refined. Return the logits from "
            "before the argmax."
        )
    if unloaded_tensors:
        _require_unused(net, unloaded_tensors, spec.weights)
    net.code_digest = code.compute_digest()
    classes = spec.load_declared_classes(base_directory, net, output_count)
    return Segmenter(net, classes, preprocessing.apply_defaults(net.preprocessing_defaults))
