"""A feature extractor built from any timm model."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, pad

from ucda.common.data.grid import STRIDE, TOKEN_PIXELS
from ucda.common.errors import UserError, format_suggestion, get_first_line
from ucda.common.models.adapters import attach_adapters
from ucda.common.models.deeplabv2 import DEEPLAB_BACKBONES
from ucda.common.models.hub import find_cached_file
from ucda.common.models.segformer import MIT_DEPTHS, create_mit

_PROBE_SIZE = (2, 19)  # in multiples of the stride; no backbone has this as its native input size
# Transformers accept other input sizes only with an option, which differs between model families.
_DYNAMIC_SIZE_OPTIONS: list[dict[str, Any]] = [
    {"dynamic_img_size": True},
    {"strict_img_size": False, "always_partition": True},
]


class Backbone(nn.Module):
    """Extracts a timm model's feature maps at stride 4 and coarser, each (B, C, h, w), at any input size."""

    def __init__(
        self,
        name: str,
        pretrained: bool = False,
        weights: str | None = None,
        frozen: bool = False,
        tiles: int = 1,
        token_pixels: int = TOKEN_PIXELS,
        max_stride: int | None = None,
    ) -> None:
        """If `frozen`, the input is rescaled so that one patch covers `token_pixels` pixels a side.

        A frozen backbone splits its input into `tiles` × `tiles` parts. With `max_stride`, a CNN ends there.
        """
        super().__init__()
        self.name = name
        self.model = _create_timm_model(name, pretrained, weights)
        if max_stride:
            _drop_coarse_stages(self.model, max_stride)
        feature_info = self.model.feature_info
        self.level_indices = [
            index for index, stride in enumerate(feature_info.reduction()) if stride >= STRIDE
        ] or [-1]
        self.channels: list[int] = [feature_info.channels()[index] for index in self.level_indices]
        self.strides: list[int] = [feature_info.reduction()[index] for index in self.level_indices]
        self.config: dict[str, Any] = self.model.pretrained_cfg
        self.fixed_size = None
        self.token_pixels = token_pixels
        self.patch_size = token_pixels
        self.frozen = frozen
        self.tiles = 1
        self.adapters = nn.ModuleList()
        # A model that fails on the probe input supports only its native input size.
        try:
            with torch.no_grad():
                probe_size = [multiple * self.strides[-1] for multiple in _PROBE_SIZE]
                self.eval()(torch.zeros(1, 3, *probe_size))
        except (AssertionError, IndexError, RuntimeError):
            self.fixed_size = self.config["input_size"][1:]
        if frozen:
            self._freeze_transformer(name)
            self.tiles = tiles

    @property
    def is_plain_transformer(self) -> bool:
        return len(set(self.strides)) == 1 and not self.fixed_size and hasattr(self.model, "norm")

    def _freeze_transformer(self, name: str) -> None:
        """Freeze the weights, output a layer at each quarter of the depth, and give the head the last two."""
        if not self.is_plain_transformer:
            raise UserError(f"'{name}' cannot be a guide or a frozen student: both require a plain ViT.")
        depth = self.model.out_indices[-1] + 1
        self.model.out_indices = sorted({max(0, quarter * depth // 4 - 1) for quarter in (1, 2, 3, 4)})
        self.model.norm = True
        self.level_indices = list(range(len(self.model.out_indices)))[-2:]
        self.patch_size = self.strides[0]
        self.channels = self.channels[-1:] * len(self.level_indices)
        self.strides = [self.token_pixels] * len(self.level_indices)
        self.requires_grad_(False)

    def add_adapters(self, rank: int) -> None:
        """Attach an adapter to each transformer block, unless `rank` is 0."""
        if rank and not self.frozen:
            raise UserError(
                "Adapters require a frozen backbone. Set student.frozen, or student.adapters = 0."
            )
        if rank:
            self.adapters = attach_adapters(self.model.model.blocks, self.channels[-1], rank)

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.select_head_inputs(self.compute_all_layers(images))

    def select_head_inputs(self, layers: list[Tensor]) -> list[Tensor]:
        """Return the feature maps that the head reads, from the result of `compute_all_layers`."""
        return [layers[index] for index in self.level_indices]

    def compute_all_layers(self, images: Tensor) -> list[Tensor]:
        """Return every feature map that the timm model outputs, each (B, C, h, w)."""
        return self._compute_tiled_layers(images) if self.tiles > 1 else self._compute_layers(images)

    def _compute_tiled_layers(self, images: Tensor) -> list[Tensor]:
        """Attention is quadratic in the token count, so a large frame is computed in tiles.

        A tile lacks context, so the last layer is averaged with that of the frame reduced to a tile's size.
        """
        count = self.tiles
        height, width = images.shape[-2:]
        multiple = count * TOKEN_PIXELS
        tile_size = [(side + multiple - 1) // multiple * TOKEN_PIXELS for side in (height, width)]
        images = pad(images, (0, count * tile_size[1] - width, 0, count * tile_size[0] - height), "replicate")
        tiles = images.unflatten(3, (count, -1)).unflatten(2, (count, -1)).permute(2, 4, 0, 1, 3, 5)
        parts = torch.cat([tiles.flatten(0, 2), avg_pool2d(images, count)])
        part_layers = [layer.unflatten(0, (count**2 + 1, -1)) for layer in self._compute_layers(parts)]
        layers = [
            layer[:-1].unflatten(0, (count, count)).permute(2, 3, 0, 4, 1, 5).flatten(4).flatten(2, 3)
            for layer in part_layers
        ]
        context = interpolate(part_layers[-1][-1], scale_factor=count, mode="bilinear")
        layers[-1] = (layers[-1] + context) / 2
        return [layer[..., : height // TOKEN_PIXELS, : width // TOKEN_PIXELS] for layer in layers]

    def _compute_layers(self, images: Tensor) -> list[Tensor]:
        if self.patch_size != self.token_pixels:
            input_size = [
                (side + self.token_pixels - 1) // self.token_pixels * self.patch_size
                for side in images.shape[-2:]
            ]
            images = interpolate(images, input_size, mode="bilinear")
        if self.fixed_size:
            images = interpolate(images, self.fixed_size, mode="bilinear", antialias=True)
        layers = self.model(images)
        is_channels_last = getattr(self.model, "output_fmt", None) == "NHWC"
        return [layer.permute(0, 3, 1, 2) if is_channels_last else layer for layer in layers]


def _drop_coarse_stages(model: Any, max_stride: int) -> None:
    """Stop a timm feature extractor at `max_stride`, and delete the later stages where its family allows."""
    feature_info = model.feature_info
    level_count = sum(stride <= max_stride for stride in feature_info.reduction())
    feature_info.out_indices = feature_info.out_indices[:level_count]
    if last_stage := feature_info.get_dicts()[-1].get("stage"):
        model.blocks = model.blocks[:last_stage]


def check_backbone(name: str) -> None:
    if not (timm.is_model(name) or name in DEEPLAB_BACKBONES or name in MIT_DEPTHS):
        suggestion = format_suggestion(name, [*DEEPLAB_BACKBONES, *MIT_DEPTHS, *timm.list_models()])
        hint = suggestion or " `timm.list_models()` lists the valid names."
        raise UserError(f"The student '{name}' is not a timm model.{hint}")


def _find_cached_weights(name: str) -> Path | None:
    config = timm.get_pretrained_cfg(name)
    if not (config and config.hf_hub_id):
        return None
    if not (file_name := config.hf_hub_filename):
        return find_cached_file(config.hf_hub_id, "model.safetensors", "pytorch_model.bin")
    converted_name = file_name.replace("pytorch_model", "model").replace(".bin", ".safetensors")
    return find_cached_file(config.hf_hub_id, converted_name, file_name)


@contextmanager
def _hide_classifier_warning() -> Iterator[None]:
    """timm warns that a feature extractor does not load the classifier's weights, which is intended."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("Unexpected keys (classifier.")

    timm_logger = logging.getLogger("timm.models._builder")
    timm_logger.addFilter(is_relevant)
    try:
        yield
    finally:
        timm_logger.removeFilter(is_relevant)


@_hide_classifier_warning()
def _create_timm_model(name: str, pretrained: bool, weights_path: str | None) -> Any:
    check_backbone(name)
    options: dict[str, Any] = {"features_only": True, "pretrained": pretrained or bool(weights_path)}
    if weights_path:
        options["pretrained_cfg_overlay"] = {"file": weights_path}
    try:
        if name in MIT_DEPTHS:
            return create_mit(name, pretrained, weights_path)
        if (
            pretrained
            and not weights_path
            and (cached_path := _find_cached_weights(DEEPLAB_BACKBONES.get(name, name)))
        ):
            # `custom_load` is for the publisher's original file, and the hub stores a state dict.
            options["pretrained_cfg_overlay"] = {"file": str(cached_path), "custom_load": False}
        if name in DEEPLAB_BACKBONES:
            return timm.create_model(DEEPLAB_BACKBONES[name], **options, output_stride=8, out_indices=[4])
        for size_options in _DYNAMIC_SIZE_OPTIONS:
            with suppress(TypeError):
                return timm.create_model(name, **options, **size_options)
        return timm.create_model(name, **options)
    except Exception as error:  # timm, torch and the hub client raise different exception types
        raise UserError(
            f"Cannot build '{name}': {get_first_line(error)}\n"
            "If its weights are the cause, give a local file as student.weights or guide.weights in --config."
        ) from error
