"""Fuses the owners' predictions by Eq. 2-3, their soft form, or the other rules that the paper compares.

Shapes use K owners, P cells and C target classes. A (P, C) tensor is stored class-major, because sums and
maxima over classes are fastest in that layout.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from ucda.common.data.array_ops import compute_argmax_uint8, normalise_sum, sample_planes
from ucda.common.data.grid import STRIDE, Size
from ucda.common.data.prototypes import Prototypes
from ucda.common.data.supervision import VOID, Supervision, is_uncertain

FusionRule = Literal["blend", "cosine", "euclidean", "softmax", "entropy", "mean", "vote"]

# A finite score that ranks behind every real score, but ahead of an abstention's infinite one.
_WORST_SCORE = torch.finfo(torch.float32).max
_EPSILON = 1e-30
_BLEND_SHARPNESS = 3


@dataclass(frozen=True)
class Prediction:
    """One owner's prediction for one image, over the G class groups that its model distinguishes."""

    logits: Tensor
    """The logits of each cell (P, G)."""
    abstains: Tensor
    """Whether the owner abstains on each cell (P,), bool."""
    membership: Tensor
    """The binary matrix (G, C) of the target classes in each group."""

    @classmethod
    def from_planes(cls, logits: Tensor, abstains: Tensor, membership: Tensor) -> "Prediction":
        """Build a prediction from logits (G, h, w) and abstentions (h, w)."""
        return cls(logits.flatten(1).contiguous().T, abstains.flatten(), membership)

    def sample_pixels(self, grid_size: Size, points: Tensor) -> "Prediction":
        """Return the prediction at the pixels `points` (n, 2), as if each were a cell."""
        logits = sample_planes(self.logits.T.unflatten(1, grid_size), points, STRIDE)
        rows, columns = (points // STRIDE).T
        return Prediction(logits, self.abstains.view(grid_size)[rows, columns], self.membership)

    @property
    def class_ids(self) -> Tensor:
        """The lowest class id in each cell's predicted group (P,), or VOID where the owner abstains."""
        group_ids = compute_argmax_uint8(self.logits.T, 0).int()
        return self.membership.argmax(1)[group_ids].masked_fill(self.abstains, VOID)


def compute_reliability(
    logits: Tensor, prototypes: Prototypes, rule: FusionRule = "cosine"
) -> tuple[Tensor, Tensor]:
    """Return R_p and R_n, each (P,): Eq. 2 at the most and the least likely class of `logits` (P, G)."""
    planes = logits.T
    if rule == "cosine":
        similarity = normalize(prototypes.means, dim=-1) @ planes  # (G, P), scaled by the logits' norm
        logit_norm = planes.square().sum(0).sqrt().clamp(min=1e-12)
    else:
        similarity = -torch.cdist(prototypes.means, logits, compute_mode="donot_use_mm_for_euclid_dist")
        logit_norm = torch.ones(())
    # A class without a prototype can neither win Eq. 3's argmax nor be the negative class.
    lacks_prototype = prototypes.counts == 0
    most_likely = compute_argmax_uint8(planes, 0).long()
    least_likely = compute_argmax_uint8(
        torch.where(lacks_prototype, -torch.inf, 0)[:, None] - planes, 0
    ).long()
    positive, negative = similarity.gather(0, torch.stack([most_likely, least_likely])) / logit_norm
    positive = positive.masked_fill(lacks_prototype.take(most_likely), -_WORST_SCORE)
    return positive, negative.masked_fill(lacks_prototype.take(least_likely), _WORST_SCORE)


def select_owners(positive: Tensor, negative: Tensor, abstains: Tensor) -> tuple[Tensor, Tensor]:
    """Return Eq. 3's owner indices u and v, each (P,), from the reliabilities R_p and R_n (K, P)."""
    positive_owner = positive.masked_fill(abstains, -torch.inf).max(0).indices
    negative_owner = negative.masked_fill(abstains, torch.inf).min(0).indices
    return positive_owner, negative_owner


@dataclass(frozen=True)
class FusedPrediction:
    positive: Tensor
    """The positive distribution σ(L_p), (P, C). It is zero where every owner abstains."""
    negative: Tensor
    """The negative distribution σ(L_n), (P, C)."""
    weights: Tensor
    """Each owner's weight in σ(L_p), (K, P)."""

    def replace_probabilities(self, probabilities: Tensor) -> "FusedPrediction":
        """Return a copy that uses `probabilities` (P, C) as both the positive and negative distribution."""
        return FusedPrediction(probabilities, probabilities, self.weights)

    def build_supervision(self, threshold: float) -> Supervision:
        """Return the pseudo-labels, with both distributions for the cells under `threshold` (Eq. 5)."""
        is_void = self.weights.sum(0) == 0
        pseudo_labels = compute_argmax_uint8(self.positive.T, 0).masked_fill(is_void, VOID)
        uncertain = is_uncertain(self.positive, threshold) & ~is_void
        cell_indices = uncertain.nonzero().T.expand(self.positive.shape[1], -1)
        positive = self.positive.T.gather(1, cell_indices).T
        negative = self.negative.T.gather(1, cell_indices).T
        return Supervision(pseudo_labels, uncertain, positive, negative)


def fuse_predictions(
    predictions: Sequence[Prediction],
    prototype_bank: Sequence[Prototypes],
    rule: FusionRule,
    trust: Tensor | None = None,
) -> FusedPrediction:
    """Fuse the K owners' `predictions` by `rule`. `trust` (K,) weights the owners in the `blend` rule."""
    probabilities = complete_probabilities(predictions, trust if rule == "blend" else None)
    abstains = torch.stack([prediction.abstains for prediction in predictions])
    if rule == "blend":
        blend_weights = _compute_blend_weights(predictions, prototype_bank, trust, abstains)
        weights = blend_weights, blend_weights
    else:
        weights = _compute_rule_weights(rule, predictions, prototype_bank, probabilities, abstains)
    positive_weights, negative_weights = (owner_weights * ~abstains.all(0) for owner_weights in weights)
    positive = _mix_probabilities(positive_weights, probabilities)
    negative = positive if rule == "blend" else _mix_probabilities(negative_weights, probabilities)
    return FusedPrediction(positive, negative, positive_weights)


def _mix_probabilities(weights: Tensor, probabilities: Tensor) -> Tensor:
    """Return the sum over owners of `weights` (K, P) times `probabilities` (K, P, C), as (P, C)."""
    total = torch.zeros_like(probabilities[0])
    for weight, owner_probabilities in zip(weights, probabilities, strict=True):
        total.addcmul_(owner_probabilities, weight[:, None])
    return total


def _compute_blend_weights(
    predictions: Sequence[Prediction],
    prototype_bank: Sequence[Prototypes],
    trust: Tensor | None,
    abstains: Tensor,
) -> Tensor:
    """Return owner weights (K, P) by Eq. 3 with a softmax for its argmax, so no one owner decides a cell."""
    cosines = torch.stack(
        [
            compute_reliability(prediction.logits, prototypes)[0]
            for prediction, prototypes in zip(predictions, prototype_bank, strict=True)
        ]
    )
    weights = (_BLEND_SHARPNESS * cosines.clamp(min=-1)).exp() * ~abstains
    return normalise_sum(weights if trust is None else weights * trust[:, None], 0)


def _compute_rule_weights(
    rule: FusionRule,
    predictions: Sequence[Prediction],
    prototype_bank: Sequence[Prototypes],
    probabilities: Tensor,
    abstains: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the owner weights (K, P) in σ(L_p) and in σ(L_n). They differ only for the prototype rules."""
    if rule in ("mean", "vote"):
        weights = (~abstains).float()
        if rule == "vote":
            votes = one_hot(probabilities.argmax(-1), probabilities.shape[-1])
            # The probabilities add less than one vote, so they only break ties.
            vote_counts = (weights[..., None] * (votes + probabilities / (len(predictions) + 1))).sum(0)
            weights = weights * (probabilities.argmax(-1) == vote_counts.argmax(-1))
        weights = normalise_sum(weights, 0)
        return weights, weights
    if rule in ("cosine", "euclidean"):
        scores = [
            compute_reliability(prediction.logits, prototypes, rule)
            for prediction, prototypes in zip(predictions, prototype_bank, strict=True)
        ]
        positive, negative = (torch.stack(owner_scores) for owner_scores in zip(*scores, strict=True))
    else:
        group_probabilities = [prediction.logits.softmax(-1) for prediction in predictions]
        if rule == "softmax":
            positive = torch.stack([distribution.amax(-1) for distribution in group_probabilities])
        else:  # negative entropy
            positive = torch.stack(
                [distribution.xlogy(distribution).sum(-1) for distribution in group_probabilities]
            )
        negative = -positive
    positive_owner, negative_owner = select_owners(positive, negative, abstains)
    owner_indices = torch.arange(len(predictions), device=abstains.device)[:, None]
    return (owner_indices == positive_owner).float(), (owner_indices == negative_owner).float()


def complete_probabilities(predictions: Sequence[Prediction], trust: Tensor | None = None) -> Tensor:
    """Return each owner's probabilities over the target classes, (K, P, C).

    Two quantities that an owner cannot predict are taken from the mean of the owners that can: the
    probability of a class that it lacks, and the split of a group's probability among its classes.
    `trust` (K,) weights that mean.
    """
    # For each class: the probability of its group, and the size of that group (0 where the owner lacks it).
    group_totals = torch.stack(
        [prediction.membership.T @ prediction.logits.T.softmax(0) for prediction in predictions]
    ).mT
    group_sizes = torch.stack(
        [prediction.membership.sum(1) @ prediction.membership for prediction in predictions]
    )[:, None]
    if group_sizes.max() == 1 and (group_sizes == group_sizes[0]).all():
        return group_totals
    # A uniform split of a group matters only where no active owner predicts the class separately.
    is_active = ~torch.stack([prediction.abstains for prediction in predictions])[..., None]
    owner_weights = is_active * ((group_sizes == 1) + 1e-9 * (group_sizes > 1))
    if trust is not None:
        owner_weights = owner_weights * trust[:, None, None]
    weighted_sum = (owner_weights * group_totals / group_sizes.clamp(min=1)).sum(0)
    mean_probabilities = weighted_sum / owner_weights.sum(0).clamp(min=_EPSILON) + _EPSILON
    completed = []
    for prediction, group_total, group_size in zip(predictions, group_totals, group_sizes, strict=True):
        same_group = prediction.membership.T @ prediction.membership
        within_group_fractions = mean_probabilities / (same_group @ mean_probabilities.T).T.clamp(
            min=_EPSILON
        )
        known = group_total * within_group_fractions
        imputed = mean_probabilities * (group_size == 0)
        completed.append((known * (1 - imputed.sum(-1, keepdim=True)).clamp(min=0) + imputed).T)
    return normalise_sum(torch.stack(completed), 1).mT


def compute_consensus_prototypes(predictions: Sequence[Prediction], threshold: float) -> list[Prototypes]:
    """Apply Eq. 1 to only the cells where all non-abstaining owners confidently predict the same class."""
    confidence, class_ids = complete_probabilities(predictions).max(-1)
    abstains = torch.stack([prediction.abstains for prediction in predictions])
    candidate_ids = class_ids.masked_fill(abstains, -1).amax(0)
    is_consensus = (abstains | ((class_ids == candidate_ids) & (confidence >= threshold))).all(0)
    return [
        Prototypes.from_logits(prediction.logits[is_consensus & ~prediction.abstains])
        for prediction in predictions
    ]
