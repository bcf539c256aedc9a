"""Array reductions that are several times faster on a CPU than their PyTorch and NumPy equivalents."""

from functools import reduce
from operator import ior

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample


def compute_argmax_uint8(scores: Tensor, dim: int) -> Tensor:
    """Return `scores.argmax(dim)` as uint8, for up to 255 classes. It is fastest on class-major memory."""
    class_count = scores.shape[dim]
    # Reversed indices make `amax` select the first class in a tie.
    reversed_indices = torch.arange(class_count - 1, -1, -1, dtype=torch.uint8, device=scores.device)
    is_maximum = (scores == scores.amax(dim, keepdim=True)).view(torch.uint8)
    trailing_dims = [1] * (scores.dim() - 1 - dim % scores.dim())
    return class_count - 1 - (is_maximum * reversed_indices.view(-1, *trailing_dims)).amax(dim)


def normalise_sum(weights: Tensor, dim: int) -> Tensor:
    """Scale `weights` to sum to 1 along `dim`. An all-zero slice stays zero."""
    return weights / weights.sum(dim, keepdim=True).clamp(min=1e-12)


def sample_planes(planes: Tensor, points: Tensor, stride: float | Tensor) -> Tensor:
    """Interpolate `planes` (N, h, w), whose cells cover `stride` pixels, at pixels (n, 2): (n, N)."""
    coordinates = 2 * (points + 0.5) / stride / torch.tensor(planes.shape[1:]) - 1
    grid = coordinates.flip(1)[None, None]
    return grid_sample(planes[None], grid, padding_mode="border", align_corners=False)[0, :, 0].T


def encode_run_lengths(*masks: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Split the pixels into runs in which no mask changes. Return each mask's run values, and the lengths."""
    flat_masks = [mask.ravel() for mask in masks]
    is_boundary = reduce(ior, (mask[1:] != mask[:-1] for mask in flat_masks))
    run_ends = np.append(np.flatnonzero(is_boundary), len(is_boundary))
    return [mask[run_ends] for mask in flat_masks], np.diff(run_ends, prepend=-1)
