"""The pure functions of TC-ADA's stage 2. Shapes use B crops, C classes, h × w cells."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ucda.common.data.grid import STRIDE, TOKEN_PIXELS
from ucda.common.data.supervision import VOID


@dataclass(frozen=True)
class Crops:
    """A batch of training crops with their targets."""

    images: Tensor
    """RGB images (B, 3, H, W), uint8."""
    features: Sequence[Tensor]
    """A frozen backbone's cached feature maps, each (B, channels, H/8, W/8). It may be empty."""
    label: Tensor
    """The class id of each cell (B, h, w), int64."""
    weight: Tensor
    """The loss weight of each cell (B, h, w)."""

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, batch_slice: slice) -> "Crops":
        features = [level[batch_slice] for level in self.features]
        return Crops(self.images[batch_slice], features, self.label[batch_slice], self.weight[batch_slice])

    @staticmethod
    def concatenate(batches: Sequence["Crops"]) -> "Crops":
        return Crops(
            torch.cat([batch.images for batch in batches]),
            [torch.cat(level) for level in zip(*(batch.features for batch in batches), strict=True)],
            torch.cat([batch.label for batch in batches]),
            torch.cat([batch.weight for batch in batches]),
        )


def sample_class_mask(label: Tensor) -> Tensor:
    """Return ClassMix's mask M (B, h, w): the cells of a random half of the classes in each crop."""
    class_ids = label.flatten(1)
    is_present = torch.zeros(len(class_ids), VOID + 1, device=class_ids.device).scatter_(1, class_ids, 1)
    is_present[:, VOID] = 0
    # The classes that are present take the first ranks, in random order.
    class_ranks = (is_present * (1 + torch.rand_like(is_present))).argsort(1, descending=True).argsort(1)
    selected_count = (is_present.sum(1, keepdim=True) / 2).ceil()
    return (class_ranks < selected_count).gather(1, class_ids).view_as(label)


def mix_classes(donor: Crops, context: Crops) -> Crops:
    """Paste the cells of half of the classes in each `donor` crop onto the matching `context` crop."""
    # Cached features can only be cut at token boundaries.
    stride = TOKEN_PIXELS // STRIDE if donor.features else 1
    mask = sample_class_mask(donor.label[:, ::stride, ::stride])[:, None].byte()

    def paste_masked(foreground: Tensor, background: Tensor) -> Tensor:
        resized_mask = interpolate(mask, foreground.shape[-2:]).bool()
        return torch.where(
            resized_mask if foreground.ndim == 4 else resized_mask[:, 0], foreground, background
        )

    return Crops(
        paste_masked(donor.images, context.images),
        [paste_masked(*level) for level in zip(donor.features, context.features, strict=True)],
        paste_masked(donor.label, context.label),
        paste_masked(donor.weight, context.weight),
    )


def compute_confident_fraction(confidence: Tensor, threshold: float) -> Tensor:
    """Return η, each crop's fraction of cells with `confidence` ≥ `threshold`, expanded to (B, h, w)."""
    return (confidence >= threshold).float().mean((1, 2), keepdim=True).expand_as(confidence)


def compute_ema_momentum(step: int, max_momentum: float) -> float:
    """Return the EMA teacher's momentum at `step`, which rises from 0 to `max_momentum`."""
    return min(1 - 1 / (step + 1), max_momentum)


def compute_labelled_weight(
    labelled_count: int, source_count: int, saturation: float, reference_ratio: float
) -> float:
    """Return the labelled branch's weight w_t = min(1, E(labelled_count) / E(source_count) / r₀).

    E(n) = (1 − βⁿ) / (1 − β) is the effective sample count, β is `saturation` and r₀ is `reference_ratio`.
    """
    return min(1, (1 - saturation**labelled_count) / (1 - saturation**source_count) / reference_ratio)


def compute_mix_weights(progress: float, start_fraction: float, end_fraction: float) -> tuple[float, float]:
    """Return TDM's loss weights λ_st and λ_tt, which sum to 2, at the training `progress` in [0, 1]."""
    target_fraction = start_fraction + (end_fraction - start_fraction) * min(1, progress)
    return 2 * (1 - target_fraction), 2 * target_fraction


def estimate_likelihood(counts: Tensor, prior_count: float) -> Tensor:
    """Return P(pseudo-label | true class), (C, C), from cell `counts` indexed (true class, pseudo-label).

    Each row gets `prior_count` pseudo-counts, mostly on the diagonal, which cover classes with no labels.
    """
    counts = counts + prior_count * (0.8 * torch.eye(len(counts)) + 0.2 / len(counts))
    return counts / counts.sum(1, keepdim=True)
