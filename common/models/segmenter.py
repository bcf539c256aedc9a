"""A segmentation model that maps RGB images to logits, with its preprocessing and its class set."""

from collections.abc import Mapping, Sequence
from math import ceil
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

from ucda.common.config import Config
from ucda.common.data.array_ops import compute_argmax_uint8
from ucda.common.data.class_map import IGNORE, ClassMap
from ucda.common.data.classes import ClassSet
from ucda.common.data.grid import Size, compute_working_size, scale_size
from ucda.common.data.images import MAX_PIXELS
from ucda.common.errors import TooLargeError
from ucda.common.models.device import CPU_FLOAT32, Device
from ucda.common.models.edge_filter import align_to_edges
from ucda.common.models.resampling import Axis, build_band_matrices, build_grid_matrix, upsample_to_image


class Preprocessing(Config):
    channels: Literal["RGB", "BGR"] = "RGB"
    """The channel order that the model expects; `mean` and `std` are in this order."""
    range: Literal[1, 255] = 1
    """The value of white before `mean` is subtracted."""
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)
    padding: Literal["edge", "zero"] = "edge"
    """The padding of the bottom and right edges, after normalisation, if the model needs a larger input."""
    height: int | None = Field(None, ge=16, le=4096)
    """The frame height that the model expects. Frames are rescaled to it."""
    longest_side: int | None = Field(None, ge=16)
    """Frames with a longer side are downscaled to this length."""
    zoom: float = Field(1, ge=1, le=4)
    """The factor by which frames are upscaled after `longest_side` is applied."""

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.range == 255 and not {"mean", "std"} <= self.model_fields_set:
            raise ValueError("with range = 255, give both `mean` and `std`; the defaults are for range 1.")
        if self.range == 1 and max(self.mean) > 1:
            raise ValueError(f"`mean` is {self.mean}, expected at most 1 with range = 1. Add range = 255.")
        return self

    def apply_defaults(self, defaults: Mapping[str, Any]) -> "Preprocessing":
        """Return a copy that takes every key that was not set explicitly from the model's `defaults`."""
        return Preprocessing.parse({**defaults, **self.model_dump(exclude_unset=True)}, "preprocessing")


MIN_SCALE = 0.125
MAX_SCALE = 4
Scale = Annotated[float, Field(ge=MIN_SCALE, le=MAX_SCALE)]


class View(Config):
    """A test-time augmentation: a scale factor and an optional horizontal flip."""

    scale: Scale = 1.0
    flip: bool = False


class Net(nn.Module):
    """Maps normalised, padded images (B, 3, H, W) to logits (B, N, h, w), before any final upsampling."""

    size_multiple = 1
    """H and W must be multiples of this."""
    align_corners = False
    """The `align_corners` setting of the network's original final upsampling."""
    backbone_prefix: str | tuple[str, ...] = "backbone."
    """The prefix of the backbone's keys in the state dict of `native`."""
    has_sigmoid_outputs: bool | None = None
    """Whether each output is an independent logit of its class against all others. None if undetermined."""
    background_channel: int | None = None
    """The index at which a logit of 0 is inserted among sigmoid outputs: it wins where none of them fires."""
    edge_filter = False
    """Whether predictions at the image size go through `align_to_edges`. Those on the grid never do."""
    code_digest = ""
    """Identifies the code or configuration that built the network, where the source file does not."""

    @property
    def native(self) -> nn.Module:
        """The module whose state dict is the model's checkpoint."""
        return self

    @property
    def unused_outputs(self) -> list[int]:
        """The output channels that only reserve a class id, and are never predicted."""
        return []

    def list_notes(self) -> list[str]:
        """Describe how the outputs are read, where that is not as one softmax."""
        return ["its outputs are read as independent sigmoids"] if self.has_sigmoid_outputs else []

    def save_native(self, directory: Path) -> str | None:
        """Save the weights in their library's format, and return their path relative to `directory`.

        None means that nothing was saved, and the caller saves the state dict of `native`.
        """
        return None


IDENTITY_VIEW = View()
MAX_VIEWS = 16
_MAX_BAND_ELEMENTS = {"cpu": 2**21, "cuda": 2**26}


class Segmenter(nn.Module):
    """A network with its class set and preprocessing.

    Its methods take images (B, 3, H, W) uint8. If they are crops, `frame_size` is the size of their frames.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, net: Net, classes: ClassSet, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.net = net
        self.classes = classes
        self.preprocessing = preprocessing
        self.device = CPU_FLOAT32
        for name in ("mean", "std"):
            uint8_scale_values = torch.tensor(getattr(preprocessing, name)) * (255 / preprocessing.range)
            self.register_buffer(name, uint8_scale_values.view(3, 1, 1), persistent=False)

    def move_to(self, device: Device) -> Self:
        """Move the weights to `device`, and run in its precision from now on."""
        self.device = device
        return self.to(device.torch_device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def match_classes(
        self, target_classes: ClassSet, mapping: Mapping[str, Sequence[str]] | None = None
    ) -> ClassMap:
        """Map the model's classes to `target_classes`, ignoring the network's unused outputs."""
        unused_mapping = {self.classes.classes[channel]: [IGNORE] for channel in self.net.unused_outputs}
        mapping = {**(mapping or {}), **unused_mapping}
        return ClassMap.match_classes(self.classes, target_classes, mapping, self.net.background_channel)

    def forward(
        self, images: Tensor, features: Sequence[Tensor] = (), frame_size: Size | None = None
    ) -> Tensor:
        """Return logits (B, N, H, W). With precomputed `features`, a student skips its backbone."""
        logits, (rows, columns) = self._run_network(images, frame_size, IDENTITY_VIEW, features, True)
        return upsample_to_image(logits.contiguous(), rows, columns)

    def predict_class_ids(
        self,
        images: Tensor,
        frame_size: Size | None = None,
        class_map: ClassMap | None = None,
        features: Sequence[Tensor] = (),
        scale: float = 1,
    ) -> Tensor:
        """Return the argmax of `forward`, or the target ids under `class_map`: (B, H, W) uint8, on the CPU.

        The logits are upsampled in bands of rows, so that each band fits in the processor's cache.
        """
        logits, (rows, columns) = self._run_network(images, frame_size, View(scale=scale), features, True)
        logits = logits.contiguous()
        elements_per_row = logits[..., 0, 0].numel() * columns.image
        band_height = max(1, _MAX_BAND_ELEMENTS[logits.device.type] // elements_per_row)
        id_bands = []
        for row_slice, weights in build_band_matrices(rows, band_height, logits.device):
            band_rows = Axis.create_identity(row_slice.stop - row_slice.start)
            band = weights @ upsample_to_image(logits[..., row_slice, :], band_rows, columns)
            id_bands.append(class_map.compute_class_ids(band) if class_map else compute_argmax_uint8(band, 1))
        return torch.cat(id_bands, 1).cpu()

    def compute_grid_logits(
        self,
        images: Tensor,
        frame_size: Size | None = None,
        view: View = IDENTITY_VIEW,
        features: Sequence[Tensor] = (),
    ) -> Tensor:
        """Return the mean of `forward` over each grid cell, (B, N, ⌈H/4⌉, ⌈W/4⌉).

        The logits are never materialised at the image size.
        """
        logits, (rows, columns) = self._run_network(images, frame_size, view, features, False)
        row_matrix = build_grid_matrix(rows, False, logits.device)
        column_matrix = build_grid_matrix(columns, view.flip, logits.device)
        return row_matrix @ logits @ column_matrix.T

    def compute_features(self, images: Tensor, all_layers: bool = False) -> list[Tensor]:
        """Run only a student's backbone, and return its feature maps, each (B, C, h, w)."""
        with self.device.select_kernels():
            inputs, _ = self._preprocess_images(images, None, IDENTITY_VIEW)
            return list(self.net.encode(inputs, all_layers))  # type: ignore[operator]

    def _run_network(
        self,
        images: Tensor,
        frame_size: Size | None,
        view: View,
        features: Sequence[Tensor],
        is_full_size: bool,
    ) -> tuple[Tensor, list[Axis]]:
        """Return the network's float32 logits (B, N, h, w), and the row and column axes to resample them."""
        inputs, resized_size = self._preprocess_images(images, frame_size, view)
        dtype = torch.bfloat16 if self.device.bfloat16 else torch.float32
        levels = [level.to(inputs.device, dtype) for level in features]
        with self.device.select_kernels():
            logits = self.net.decode(inputs, levels) if levels else self.net(inputs)  # type: ignore[operator]
            logits = logits.float()
        if (index := self.net.background_channel) is not None:
            logits = torch.cat([logits[:, :index], torch.zeros_like(logits[:, :1]), logits[:, index:]], 1)
        if is_full_size and self.net.edge_filter:
            logits = align_to_edges(logits, inputs)
        axis_lengths = zip(logits.shape[-2:], inputs.shape[-2:], resized_size, images.shape[-2:], strict=True)
        return logits, [Axis(*lengths, self.net.align_corners) for lengths in axis_lengths]

    def _preprocess_images(self, images: Tensor, frame_size: Size | None, view: View) -> tuple[Tensor, Size]:
        """Return the network's input, and its size before padding."""
        image_size = (images.shape[-2], images.shape[-1])
        frame_size = frame_size or image_size
        self.check_frame_size(frame_size, MAX_PIXELS)
        resized_size = scale_size(image_size, self.compute_scale(frame_size) * view.scale)
        # Batch normalisation needs at least two cells on the coarsest level.
        multiple = self.net.size_multiple
        padded_size = [max(2, ceil(side / multiple)) * multiple for side in resized_size]

        pixels = images.to(
            self.mean.device, memory_format=torch.channels_last, non_blocking=self.device.is_cuda
        ).float()
        if view.flip:
            pixels = pixels.flip(-1)
        if self.preprocessing.channels == "BGR":
            pixels = pixels.flip(-3)
        if resized_size != image_size:
            pixels = interpolate(pixels, resized_size, mode="bilinear", antialias=True)
        # Broadcasting over only three adjacent values is not vectorised, so a whole row is the operand.
        mean, std = (values.flatten().repeat(resized_size[1]) for values in (self.mean, self.std))
        rows = (pixels.permute(0, 2, 3, 1).flatten(2) - mean).div_(std)
        pixels = rows.unflatten(2, (-1, 3)).permute(0, 3, 1, 2)
        if tuple(padded_size) != resized_size:
            mode = "replicate" if self.preprocessing.padding == "edge" else "constant"
            padding = (0, padded_size[1] - resized_size[1], 0, padded_size[0] - resized_size[0])
            pixels = pad(pixels, padding, mode)
        return pixels.contiguous(memory_format=torch.channels_last), resized_size

    def check_frame_size(self, frame_size: Size, max_pixels: int) -> None:
        """Raise TooLargeError if the rescaled frame exceeds `max_pixels`.

        A very wide, short frame that is rescaled to a fixed height would take hours to process.
        """
        height, width = scale_size(frame_size, self.compute_scale(frame_size))
        if height * width > max_pixels:
            raise TooLargeError(
                f"the model rescales this {frame_size[1]}×{frame_size[0]} image to {width}×{height}, "
                f"which is more than {max_pixels:,} pixels."
            )

    def compute_scale(self, frame_size: Size) -> float:
        """Return the scale factor that the model's preprocessing applies to frames of `frame_size`."""
        if self.preprocessing.height:
            return self.preprocessing.height / frame_size[0]
        working_size = compute_working_size(frame_size, self.preprocessing.longest_side or max(frame_size))
        return self.preprocessing.zoom * max(working_size) / max(frame_size)
