"""Colour-guided averaging of class probabilities, which moves class boundaries onto the image's edges."""

from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

_DILATIONS = (3, 2, 1)
_REPEAT_COUNT = 2
# The softmax temperature, relative to the mean colour distance between a pixel and its neighbours.
_RELATIVE_TEMPERATURE = 0.15
_MIN_TEMPERATURE = 0.002
_MIN_PROBABILITY = 1e-20


def align_to_edges(logits: Tensor, images: Tensor) -> Tensor:
    """Return log-probabilities (B, N, H, W) for `logits` (B, N, h, w) of normalised `images` (B, 3, H, W).

    In each step a pixel takes the mean of its eight neighbours, weighted by their similarity in colour.
    """
    images = images.contiguous()
    weights = [_compute_neighbour_weights(images, dilation) for dilation in _DILATIONS]
    probabilities = interpolate(logits.contiguous().softmax(1), images.shape[-2:], mode="bilinear")
    for dilation, neighbour_weights in _REPEAT_COUNT * list(zip(_DILATIONS, weights, strict=True)):
        neighbours = _list_neighbours(probabilities, dilation)
        probabilities = neighbours[0] * neighbour_weights[0]
        for neighbour, weight in zip(neighbours[1:], neighbour_weights[1:], strict=True):
            probabilities.addcmul_(neighbour, weight)
    return probabilities.clamp(min=_MIN_PROBABILITY).log()


def _compute_neighbour_weights(images: Tensor, dilation: int) -> tuple[Tensor, ...]:
    """Return a weight (B, 1, H, W) for each neighbour. A pixel's eight weights sum to 1."""
    distances = torch.stack(
        [(neighbour - images).abs().mean(1, keepdim=True) for neighbour in _list_neighbours(images, dilation)]
    )
    temperature = _MIN_TEMPERATURE + _RELATIVE_TEMPERATURE * distances.mean(0)
    return (-distances / temperature).softmax(0).unbind()


def _list_neighbours(planes: Tensor, dilation: int) -> list[Tensor]:
    """Return `planes` shifted by `dilation` pixels in each of the eight directions."""
    padded = pad(planes, 4 * [dilation], "replicate")
    slices = (slice(None, -2 * dilation), slice(dilation, -dilation), slice(2 * dilation, None))
    shifted = [padded[..., rows, columns] for rows, columns in product(slices, slices)]
    return shifted[:4] + shifted[5:]
