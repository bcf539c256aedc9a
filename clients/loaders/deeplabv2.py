"""Loads DeepLab-V2 checkpoints in the format of AdaptSegNet and its derivatives, or of SND and DT-ST."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ucda.clients.loaders import ModelSpec
from ucda.clients.loaders.base import ThirdPartyNet, get_head_tensor
from ucda.clients.loaders.training_checkpoints import TRAINING_ONLY_KEY, read_model_tensors
from ucda.common.models.backbone import Backbone
from ucda.common.models.deeplabv2 import AtrousHead
from ucda.common.models.key_mapping import KeyMapping
from ucda.common.models.segmenter import Preprocessing, Segmenter

ANCHOR_KEY = r"(layer[56]|classifier)\.conv2d_list\.0\.bias"
_CAFFE_PREPROCESSING = {
    "channels": "BGR",
    "range": 255,
    "mean": (104.00699, 116.66877, 122.67892),
    "std": (1, 1, 1),
}
# SND and DT-ST checkpoints nest one state dict under each of these keys.
_NESTED_KEYS = ("feature_extractor", "classifier")


def find_head_name(state_dict: Mapping[str, Tensor]) -> str:
    """Return the key prefix of the classifier head in `state_dict`."""
    if any(name.startswith(_NESTED_KEYS[0]) for name in state_dict):
        return "classifier.conv2d_list"
    return "layer6.conv2d_list" if "layer6.conv2d_list.0.bias" in state_dict else "layer5.conv2d_list"


def count_default_branches(head_name: str) -> int:
    """AdaptSegNet's loop returns after two branches. It saves the others untrained, and no key tells that."""
    return 4 if head_name.startswith("classifier") else 2


def load_segmenter(spec: ModelSpec, preprocessing: Preprocessing, base_directory: Path) -> Segmenter:
    weights_path = base_directory / spec.weights
    state_dict = read_model_tensors(weights_path, ANCHOR_KEY, spec.prefix)
    head_name = find_head_name(state_dict)
    output_count = len(get_head_tensor(state_dict, f"{head_name}.0.bias", weights_path))
    is_nested = head_name.startswith("classifier")
    branch_count = spec.branches or count_default_branches(head_name)
    depth = 101 if any("layer3.6." in name for name in state_dict) else 50
    backbone = Backbone(f"deeplabv2-resnet{depth}")
    net = ThirdPartyNet(backbone, AtrousHead(backbone.channels[-1], output_count, branch_count))
    net.align_corners = True
    backbone_prefix = "feature_extractor.backbone." if is_nested else ""
    rules = [(r"^backbone\.model\.", backbone_prefix), ("^head", head_name)]
    unused_pattern = rf"conv2d_list\.[{branch_count}-9]|{TRAINING_ONLY_KEY.pattern}"
    if head_name.startswith("layer6"):
        unused_pattern += r"|^layer5\."
    key_mapping = KeyMapping(rules, unused_pattern)
    net.load_checkpoint(state_dict, key_mapping, weights_path, _nest_state_dict if is_nested else dict)
    if not is_nested:
        _apply_caffe_geometry(backbone.model)
    elif not any(name.endswith("num_batches_tracked") for name in state_dict):
        # The frozen batch norm of SND and DT-ST adds no epsilon.
        for module in net.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eps = 1e-30
    defaults = {} if is_nested else _CAFFE_PREPROCESSING
    classes = spec.load_declared_classes(base_directory, net, output_count)
    return Segmenter(net, classes, preprocessing.apply_defaults(defaults))


def _apply_caffe_geometry(resnet: Any) -> None:
    """Set the pooling, strides and dilations of `resnet` to those of the Caffe implementation."""
    resnet.maxpool.ceil_mode = True
    resnet.layer2[0].conv1.stride = (2, 2)
    resnet.layer2[0].conv2.stride = (1, 1)
    for layer, dilation in ((resnet.layer3, 2), (resnet.layer4, 4)):
        layer[0].conv2.dilation = (dilation, dilation)
        layer[0].conv2.padding = (dilation, dilation)


def _nest_state_dict(state_dict: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Split a flat state dict into one state dict for each of `_NESTED_KEYS`."""
    return {
        key: {
            name.removeprefix(f"{key}."): tensor
            for name, tensor in state_dict.items()
            if name.startswith(key)
        }
        for key in _NESTED_KEYS
    }
