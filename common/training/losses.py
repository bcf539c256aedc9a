"""The paper's loss functions (Eq. 4-10)."""

import torch
from torch import Tensor

from ucda.common.data.supervision import VOID, Supervision
from ucda.common.training.distributed import compute_loss_denominator

EPSILON = 1e-6


def compute_collaborative_loss(
    logits: Tensor,
    target: Supervision,
    cross_entropy: float,
    positive: float,
    negative: float,
    class_weights: Tensor | None = None,
) -> Tensor:
    """Return the loss of Eq. 9 and 10 for logits (..., C), divided by the number of non-void cells.

    `cross_entropy`, `positive` and `negative` weight Eq. 6, 7 and 8. With ground-truth labels and the weights
    (1, 0, 0), this is Eq. 4. `class_weights` (C,) apply to Eq. 6 and 7.
    """
    log_probs = logits.float().log_softmax(-1)
    confident_label = target.label.long().masked_fill(target.uncertain, VOID)
    cross_entropy_loss = torch.nn.functional.nll_loss(  # Eq. 6
        log_probs.flatten(0, -2), confident_label.flatten(), class_weights, ignore_index=VOID, reduction="sum"
    )
    # Unlike a boolean index, this does not wait for the GPU to count the cells.
    uncertain_indices = target.uncertain.flatten().nonzero_static(size=len(target.positive))[:, 0]
    log_probs = log_probs.flatten(0, -2).index_select(0, uncertain_indices)  # (U, C)
    weighted_log_probs = log_probs if class_weights is None else log_probs * class_weights
    positive_loss = -(target.positive * weighted_log_probs).sum()  # Eq. 7
    negative_loss = -((1 - target.negative) * (_compute_complement(log_probs) + EPSILON).log()).sum()  # Eq. 8
    denominator = compute_loss_denominator((target.label != VOID).sum())
    total_loss = cross_entropy * cross_entropy_loss + positive * positive_loss + negative * negative_loss
    return total_loss / denominator


def _compute_complement(log_probs: Tensor) -> Tensor:
    """Return 1 − p. For the top class it is the sum of the others, since subtracting would round to zero."""
    probabilities = log_probs.exp()
    top_class = log_probs.argmax(-1, keepdim=True)
    complement = 1 - probabilities
    sum_of_others = probabilities.scatter(-1, top_class, 0).sum(-1, keepdim=True)
    return complement.scatter(-1, top_class, sum_of_others)
