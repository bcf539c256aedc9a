"""The DeepLab-V2 head, and the names of its timm ResNet backbones."""

import torch
from torch import Tensor, nn

DEEPLAB_BACKBONES = {"deeplabv2-resnet101": "resnet101.tv_in1k", "deeplabv2-resnet50": "resnet50.tv_in1k"}


class AtrousHead(nn.ModuleList):
    """DeepLab-V2's head, which sums parallel dilated convolutions over the last feature map."""

    def __init__(self, in_channels: int, class_count: int, branch_count: int = 4) -> None:
        dilations = (6, 12, 18, 24)[:branch_count]
        super().__init__(
            nn.Conv2d(in_channels, class_count, 3, padding=dilation, dilation=dilation)
            for dilation in dilations
        )

    def forward(self, features: list[Tensor]) -> Tensor:
        return torch.stack([branch(features[-1]) for branch in self]).sum(0)
