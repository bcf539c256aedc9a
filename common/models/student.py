"""Student networks: a backbone with ucda's lightweight feature pyramid head, or with the paper's head."""

from collections.abc import Sequence
from functools import partial

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import interpolate

from ucda.common.config import Config
from ucda.common.data.classes import ClassSet
from ucda.common.data.grid import STRIDE
from ucda.common.errors import UserError
from ucda.common.models.backbone import Backbone
from ucda.common.models.deeplabv2 import DEEPLAB_BACKBONES, AtrousHead
from ucda.common.models.device import seed_cpu_rng
from ucda.common.models.layers import create_conv_block
from ucda.common.models.segformer import MIT_DEPTHS, MlpHead
from ucda.common.models.segmenter import Net, Preprocessing, Segmenter

_MASKED_LOGIT = -1e4
_CONTEXT_DROPOUT = 0.2
_MAX_DETAIL_STRIDE = 16
DEFAULT_CONTEXT_STRIDE = 25


class Student(Net):
    taught: Tensor
    """The mask of trained classes, (N,) bool. The other classes keep their ids, and are never predicted."""

    def __init__(self, backbone: Backbone, class_count: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.size_multiple = backbone.strides[-1]
        self.register_buffer("taught", torch.ones(class_count, dtype=torch.bool))

    @property
    def unused_outputs(self) -> list[int]:
        return (~self.taught).nonzero().flatten().tolist()

    @property
    def has_cacheable_features(self) -> bool:
        return self.backbone.frozen and not self.backbone.adapters

    def forward(self, images: Tensor) -> Tensor:
        return self.decode(images, self.backbone(images))

    def encode(self, images: Tensor, all_layers: bool) -> list[Tensor]:
        """Return the feature maps that the head reads or, with `all_layers`, all of the backbone's."""
        return self.backbone.compute_all_layers(images) if all_layers else self.backbone(images)

    def decode(self, images: Tensor, features: list[Tensor]) -> Tensor:
        """Return the head's logits (B, N, h, w), with the classes outside `taught` masked."""
        return torch.where(self.taught[:, None, None], self._compute_logits(images, features), _MASKED_LOGIT)

    def _compute_logits(self, images: Tensor, features: list[Tensor]) -> Tensor:
        raise NotImplementedError


def get_student_net(model: Segmenter) -> Student:
    assert isinstance(model.net, Student)
    return model.net


class FpnStudent(Student):
    def __init__(self, backbone: Backbone, class_count: int, width: int) -> None:
        super().__init__(backbone, class_count)
        channels = backbone.channels
        # A plain transformer resolves no edge finer than its patches, so a convolutional stem adds stride 4.
        self.detail = None
        if backbone.strides[0] > STRIDE:
            self.detail = nn.Sequential(
                create_conv_block(3, 32, 3, stride=2), create_conv_block(32, width, 3, stride=2)
            )
            channels = [width, *channels]
        self.lateral = nn.ModuleList(create_conv_block(in_channels, width, 1) for in_channels in channels)
        self.smooth = nn.ModuleList(create_conv_block(width, width, 3) for _ in channels[:-1])
        self.classifier = nn.Conv2d(width, class_count, 1)

    def _compute_logits(self, images: Tensor, features: list[Tensor]) -> Tensor:
        if self.detail is not None:
            features = [self.detail(images), *features]
        levels = [lateral(level) for lateral, level in zip(self.lateral, features, strict=True)]
        *finer_levels, merged = levels
        for level, smooth in reversed(list(zip(finer_levels, self.smooth, strict=True))):
            merged = smooth(level + interpolate(merged, level.shape[-2:], mode="bilinear"))
        return self.classifier(merged)


class PaperStudent(Student):
    def __init__(self, backbone: Backbone, class_count: int, head: nn.Module) -> None:
        super().__init__(backbone, class_count)
        self.head = head

    def _compute_logits(self, images: Tensor, features: list[Tensor]) -> Tensor:
        return self.head(features)


class RealtimeStudent(Student):
    """A light CNN resolves the detail, and a frozen ViT with few, large patches recognises the scene."""

    def __init__(self, backbone: Backbone, context: Backbone, class_count: int, width: int) -> None:
        super().__init__(backbone, class_count)
        self.context = context
        widths = [min(width // 2 << index, 2 * width) for index in range(len(backbone.channels))]
        self.lateral = nn.ModuleList(
            map(partial(create_conv_block, kernel_size=1), backbone.channels, widths)
        )
        self.project = nn.Sequential(
            nn.Dropout2d(_CONTEXT_DROPOUT), create_conv_block(sum(context.channels), widths[-1], 1)
        )
        self.reduce = nn.ModuleList(map(partial(create_conv_block, kernel_size=1), widths[1:], widths))
        self.smooth = nn.ModuleList(create_conv_block(channels, channels, 3) for channels in widths[:-1])
        self.classifier = nn.Conv2d(widths[0], class_count, 1)

    def forward(self, images: Tensor) -> Tensor:
        return self.decode(images, self.context(images))

    def encode(self, images: Tensor, all_layers: bool) -> list[Tensor]:
        return self.context(images)

    def _compute_logits(self, images: Tensor, features: list[Tensor]) -> Tensor:
        """`features` are those of `context`, over the same area as `images` at any resolution."""
        *finer_levels, merged = (
            lateral(level) for lateral, level in zip(self.lateral, self.backbone(images), strict=True)
        )
        merged = merged + interpolate(
            self.project(torch.cat(features, 1)), merged.shape[-2:], mode="bilinear"
        )
        for level, reduce, smooth in reversed(list(zip(finer_levels, self.reduce, self.smooth, strict=True))):
            merged = smooth(level + interpolate(reduce(merged), level.shape[-2:], mode="bilinear"))
        return self.classifier(merged)


class Architecture(Config):
    backbone: str = "resnet18"
    """Any timm model that outputs feature maps, or one of the paper's architectures."""
    pretrained: bool = True
    """Whether to initialise the backbone from its pretrained weights on the Hugging Face hub."""
    weights: str | None = None
    """The path of a local weights file to initialise the backbone from instead."""
    width: int = Field(64, ge=8, le=1024)
    """The channel count of the head."""
    frozen: bool = False
    """Whether to train only the head, on the features of a plain ViT."""
    adapters: int = Field(0, ge=0, le=1024)
    """The rank of the trainable adapters in a frozen backbone."""
    tiles: int = Field(1, ge=1, le=32)
    """The number of tiles along each side of a frame, in which a frozen backbone computes its features."""
    edge_filter: bool = False
    """Whether predictions are aligned to the image's colour edges, at the input's resolution."""
    zoom: float = Field(1, ge=1, le=4)
    """The factor by which input frames are upscaled. It is ignored for a frozen backbone."""
    context: str | None = None
    """A plain ViT that stays frozen, and gives a CNN backbone the context that its last stages would."""
    context_stride: int = Field(DEFAULT_CONTEXT_STRIDE, ge=8, le=256)
    """The side of the pixel square that one token of `context` covers."""

    @property
    def has_cacheable_features(self) -> bool:
        """Whether the backbone has no trainable weights, so that each image's features are computed once."""
        return self.frozen and not self.adapters

    def create_backbone(self) -> Backbone:
        if self.context and self.frozen:
            raise UserError("student.context is for a CNN backbone, which cannot be frozen.")
        max_stride = _MAX_DETAIL_STRIDE if self.context else None
        backbone = Backbone(
            self.backbone, self.pretrained, self.weights, self.frozen, self.tiles, max_stride=max_stride
        )
        backbone.add_adapters(self.adapters)
        return backbone

    def create_context(self, weights: str | None = None) -> Backbone | None:
        if not self.context:
            return None
        return Backbone(self.context, self.pretrained, weights, frozen=True, token_pixels=self.context_stride)

    def attach_head(self, backbone: Backbone, context: Backbone | None, class_count: int) -> Student:
        """Return a student on these backbones. The paper's architectures use their published width."""
        net: Student
        if context:
            net = RealtimeStudent(backbone, context, class_count, self.width)
        elif backbone.name in DEEPLAB_BACKBONES:
            net = PaperStudent(backbone, class_count, AtrousHead(backbone.channels[-1], class_count))
        elif backbone.name in MIT_DEPTHS:
            width = 256 if backbone.name in ("segformer-b0", "segformer-b1") else 768
            net = PaperStudent(backbone, class_count, MlpHead(backbone.channels, width, class_count))
        else:
            net = FpnStudent(backbone, class_count, self.width)
        net.edge_filter = self.edge_filter
        return net

    def create_model(
        self,
        classes: ClassSet,
        taught_class_ids: Sequence[int],
        longest_side: int | None,
        seed: int = 0,
        context_weights: str | None = None,
    ) -> Segmenter:
        """Create a student that predicts only `taught_class_ids`."""
        # A randomly initialised frozen backbone must equal the one that computed any cached features.
        with seed_cpu_rng(0 if self.frozen else seed):
            backbone = self.create_backbone()
        with seed_cpu_rng(0):
            context = self.create_context(context_weights)
        with seed_cpu_rng(seed):
            net = self.attach_head(backbone, context, len(classes))
        net.taught = torch.isin(torch.arange(len(classes)), torch.tensor(taught_class_ids))
        preprocessing = Preprocessing(
            mean=backbone.config["mean"],
            std=backbone.config["std"],
            longest_side=longest_side,
            zoom=1 if self.frozen else self.zoom,
        )
        return Segmenter(net, classes, preprocessing)
