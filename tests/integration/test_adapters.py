"""Adapters in frozen transformer backbones."""

import pytest
import torch

from ucda.common.data.classes import ClassSet
from ucda.common.models.student import Architecture
from ucda.server.stages.tc_ada_objective import create_ema_copy


def create_frozen_model(backbone_name, adapter_rank):
    architecture = Architecture(backbone=backbone_name, pretrained=False, frozen=True, adapters=adapter_rank)
    return architecture.create_model(ClassSet(classes=["a", "b"]), range(2), None)


@pytest.mark.parametrize(
    "backbone_name", ["test_vit", "vit_small_patch16_dinov3", "deit_tiny_distilled_patch16_224"]
)
def test_adapters_start_as_the_identity_and_are_the_only_trained_parameters(backbone_name):
    model = create_frozen_model(backbone_name, 4)
    backbone = model.net.backbone
    teacher = create_ema_copy(model)
    pixels = torch.randn(1, 3, 16, 24)
    base_features = create_frozen_model(backbone_name, 0).net.backbone(pixels)[-1]
    features = backbone(pixels)[-1]
    assert torch.equal(base_features, features)

    (features * torch.randn_like(features)).sum().backward()
    trained_parameters = {
        name: parameter
        for name, parameter in backbone.named_parameters()
        if parameter.grad is not None and parameter.grad.any()
    }
    assert len(trained_parameters) == len(backbone.adapters)
    assert all(name.startswith("adapters.") for name in trained_parameters)
    with torch.no_grad():
        for parameter in trained_parameters.values():
            parameter -= parameter.grad
    assert not torch.equal(backbone(pixels)[-1], base_features)
    assert torch.equal(teacher.net.backbone(pixels)[-1], base_features)
