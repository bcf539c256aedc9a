"""Loads a state dict of one of torchvision's segmentation models."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torchvision import models

from ucda.clients.loaders import ModelSpec
from ucda.clients.loaders.training_checkpoints import drop_training_tensors, read_model_tensors
from ucda.common.config import match_choice
from ucda.common.errors import UserError
from ucda.common.models.checkpoints import load_state_dict
from ucda.common.models.segmenter import Net, Preprocessing, Segmenter

ANCHOR_KEY = r"classifier\.(4|low_classifier)\.bias"


class TorchvisionNet(Net):
    size_multiple = 32

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    @property
    def native(self) -> nn.Module:
        return self.model

    def forward(self, images: Tensor) -> Tensor:
        features = self.model.backbone(images)
        return self.model.classifier(features.get("out", features))  # LR-ASPP takes two feature maps


def load_segmenter(spec: ModelSpec, preprocessing: Preprocessing, base_directory: Path) -> Segmenter:
    architectures = models.list_models(models.segmentation)
    architecture = match_choice(spec.architecture or "", architectures)
    if architecture not in architectures:
        raise UserError(
            f"`architecture` under [model] must be one of {', '.join(architectures)}; "
            f"got {spec.architecture!r}."
        )
    weights_path = base_directory / spec.weights
    state_dict = read_model_tensors(weights_path, ANCHOR_KEY, spec.prefix)
    head_bias_names = [
        name for name in state_dict if name.startswith("classifier.") and name.endswith(".bias")
    ]
    if not head_bias_names:
        raise UserError(
            f"{weights_path}: has no segmentation head. Use the full {spec.architecture} checkpoint."
        )
    output_count = len(state_dict[max(head_bias_names)])  # the last layer's name sorts last
    auxiliary_bias = state_dict.get("aux_classifier.4.bias")
    has_auxiliary_head = auxiliary_bias is not None and "lraspp" not in architecture
    options = {"aux_loss": True} if has_auxiliary_head else {}
    model = models.get_model(architecture, weights_backbone=None, num_classes=output_count, **options)
    if auxiliary_bias is not None and has_auxiliary_head:
        _fit_auxiliary_head(model, state_dict, len(auxiliary_bias))
    load_state_dict(model, drop_training_tensors(state_dict, model.state_dict()), weights_path)
    _set_dilations(model, spec, architecture)
    net = TorchvisionNet(model)
    return Segmenter(net, spec.load_declared_classes(base_directory, net, output_count), preprocessing)


def _fit_auxiliary_head(model: Any, state_dict: Mapping[str, Tensor], class_count: int) -> None:
    """Fine-tuning often leaves this head at COCO's 21 classes. It is never run, only saved with the copy."""
    model.aux_classifier[-1] = nn.Conv2d(model.aux_classifier[-1].in_channels, class_count, 1)
    tensors = model.aux_classifier.state_dict(prefix="aux_classifier.")
    if any(key not in state_dict or state_dict[key].shape != tensor.shape for key, tensor in tensors.items()):
        model.aux_classifier = None


def _set_dilations(model: Any, spec: ModelSpec, architecture: str) -> None:
    """Apply `output_stride` and `atrous_rates`, where they differ from those of torchvision's builder."""
    if spec.output_stride and "resnet" not in architecture:
        raise UserError(f"{architecture} has one output stride. Remove `output_stride`.")
    if spec.atrous_rates and "deeplabv3" not in architecture:
        raise UserError(f"{architecture} has no atrous pyramid. Remove `atrous_rates`.")
    if spec.output_stride:
        dilation = 1
        for layer, layer_stride in ((model.backbone.layer3, 16), (model.backbone.layer4, 32)):
            stride = 2 if layer_stride <= spec.output_stride else 1
            layer[0].conv2.stride = layer[0].downsample[0].stride = (stride, stride)
            _set_dilation(layer[0].conv2, dilation)
            dilation *= 2 // stride
            for block in layer[1:]:
                _set_dilation(block.conv2, dilation)
    for index, rate in enumerate(spec.atrous_rates or (), 1):
        _set_dilation(model.classifier[0].convs[index][0], rate)


def _set_dilation(convolution: nn.Conv2d, dilation: int) -> None:
    convolution.dilation = (dilation, dilation)
    convolution.padding = (dilation, dilation)
