"""Faster forms of the float32 convolutions that PyTorch computes slowly on a CPU, in any network."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from ucda.common.models.winograd import TILE_SIDE, convolve_3x3, count_tiles

# Below these, Winograd's transforms of the activations or of the kernel cost more than they save.
_MIN_CHANNELS = 64
_MIN_TILES = 48
_CPU = torch.device("cpu")


class FastCpuConvolutions(TorchFunctionMode):
    """Within this context, `conv2d` gives the same results up to rounding. No module is changed."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        # A module passes all seven arguments by position.
        if function is torch.conv2d and len(args) == 7:
            planes, kernel, bias, stride, padding, dilation, group_count = args
            if _has_supported_geometry(kernel, stride, padding, dilation) and _is_replaceable(planes, kernel):
                return _convolve(planes, kernel, bias, dilation[0], group_count)
        return function(*args, **(kwargs or {}))


def _has_supported_geometry(kernel: Tensor, stride: object, padding: object, dilation: object) -> bool:
    """Whether the kernel is square and not 1×1, with stride 1 and a padding that keeps the input's size."""
    side = kernel.shape[-1]
    match dilation:
        case (int(step), _) if dilation == (step, step) and side % 2 and kernel.shape[-2] == side > 1:
            return stride == (1, 1) and padding == 2 * (side // 2 * step,)
    return False


def _is_replaceable(planes: Tensor, kernel: Tensor) -> bool:
    """Whether `conv2d` would run eagerly, and return a float32 batch in the channels-last format."""
    return (
        not torch.compiler.is_compiling()
        and (planes.device, planes.dtype, planes.ndim) == (_CPU, torch.float32, 4)
        and kernel.is_contiguous(memory_format=torch.channels_last)
        and not torch.is_autocast_enabled("cpu")
        and not _is_checkpointing()
    )


def _is_checkpointing() -> bool:
    """Gradient checkpointing repeats the forward pass outside this mode, and expects the same operations."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def _convolve(planes: Tensor, kernel: Tensor, bias: Tensor | None, dilation: int, group_count: int) -> Tensor:
    side = kernel.shape[-1]
    suits_winograd = (
        (side, group_count) == (3, 1)
        and min(kernel.shape[:2]) >= _MIN_CHANNELS
        and count_tiles(planes) >= _MIN_TILES
    )
    # oneDNN has only a reference implementation of a dilated depthwise convolution's gradient.
    has_slow_gradient = kernel.shape[1] == 1 and torch.is_grad_enabled()
    if 1 < dilation <= min(planes.shape[2:]) // TILE_SIDE and (suits_winograd or has_slow_gradient):
        return _convolve_phases(planes, kernel, bias, dilation, group_count)
    if suits_winograd and dilation == 1:
        return convolve_3x3(planes, kernel, bias)
    return torch.conv2d(planes, kernel, bias, 1, side // 2 * dilation, dilation, group_count)


def _convolve_phases(
    planes: Tensor, kernel: Tensor, bias: Tensor | None, dilation: int, group_count: int
) -> Tensor:
    """A dilated convolution is an undilated one of each of the `dilation`² subsampled images."""
    count, _, height, width = planes.shape
    pixels = pad(planes, (0, -width % dilation, 0, -height % dilation)).permute(0, 2, 3, 1)
    phases = pixels.unflatten(2, (-1, dilation)).unflatten(1, (-1, dilation)).permute(0, 2, 4, 1, 3, 5)
    result = _convolve(phases.flatten(0, 2).permute(0, 3, 1, 2), kernel, bias, 1, group_count)
    pixels = result.unflatten(0, (count, dilation, dilation)).permute(0, 4, 1, 5, 2, 3)
    pixels = pixels.flatten(3, 4).flatten(1, 2)[:, :height, :width]
    return pixels.contiguous().permute(0, 3, 1, 2)
