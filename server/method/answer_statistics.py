"""Estimating IoU from answers about single pixels, some of which are wrong.

Shapes use N answers, M models, C classes and B bootstrap replicates.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ucda.common.data.array_ops import normalise_sum
from ucda.server.method.intervals import REPLICATE_COUNT, draw_bootstrap_weights

_EM_ITERATIONS = 40
_JEFFREYS_COUNT = 0.5
# A rare class's missed pixels lie in large regions that get few questions, so a review often finds none.
_UNSEEN_MISS_COUNT = 0.2


def estimate_error_probabilities(answer_ids: Tensor, predicted_ids: Tensor, beliefs: Tensor) -> Tensor:
    """Return the probability (N,) that each answer is a wrong key, by expectation maximisation.

    One wrong answer that names a rare class on a heavily weighted pixel would halve that class's IoU. An
    answer comes from one of the distributions `beliefs` (N, J, C), from a confusion with `predicted_ids` that
    other answers repeat, or from a uniformly random key. Only the last is an error.
    """
    answer_count, _, class_count = beliefs.shape
    likelihoods = torch.cat(
        [
            beliefs[torch.arange(answer_count), :, answer_ids],
            torch.zeros(answer_count, 1),
            torch.full((answer_count, 1), 1 / class_count),
        ],
        1,
    )
    mixture_weights = torch.ones(likelihoods.shape[1])
    mixture_weights[-2:] = 0.2
    correct = torch.ones(answer_count)
    for _ in range(_EM_ITERATIONS):
        confusion = torch.zeros(class_count, class_count)
        confusion.index_put_((predicted_ids, answer_ids), correct, accumulate=True)
        # Each answer is left out of its own count, or it would confirm itself.
        repeats = (confusion[predicted_ids, answer_ids] - correct).clamp(min=0)
        likelihoods[:, -2] = repeats / (confusion.sum(1)[predicted_ids] - correct + 1)
        responsibilities = normalise_sum(likelihoods * mixture_weights, 1)
        mixture_weights = responsibilities.mean(0)
        correct = 1 - responsibilities[:, -1]
    return 1 - correct


def bootstrap_iou(
    answer_ids: Tensor, predicted_ids: Tensor, weights: Tensor, error_probabilities: Tensor, class_count: int
) -> Tensor:
    """Return IoU in percent, (1 + B, M, C): the point estimate, then the replicates.

    `predicted_ids` is (N, M), and `weights` (N,) are the inverse sampling probabilities. In the point
    estimate, a class is NaN unless it has more answers than wrong keys explain.
    """
    rng = np.random.default_rng(0)
    is_true = one_hot(answer_ids, class_count).float()
    is_predicted = (predicted_ids[..., None] == torch.arange(class_count)).float()
    in_intersection = is_predicted * is_true[:, None]
    in_union = torch.maximum(is_predicted, is_true[:, None])

    weights = (weights / weights.mean()).float()
    replicate_weights = draw_bootstrap_weights(rng, len(weights))
    is_correct = (
        torch.from_numpy(rng.random((REPLICATE_COUNT, len(weights)), np.float32)) >= error_probabilities
    )
    replicate_weights *= weights * torch.cat([1 - error_probabilities[None], is_correct])
    intersections = torch.tensordot(replicate_weights, in_intersection, 1)
    unions = torch.tensordot(replicate_weights, in_union, 1)

    def draw_prior_counts(expected_count: float) -> Tensor:
        return torch.from_numpy(rng.standard_gamma(expected_count, (REPLICATE_COUNT, 1, class_count))).float()

    # Without these priors, a class with five correct answers would get the interval 100-100.
    mean_weights = torch.tensordot(weights, in_union, 1) / in_union.sum(0).clamp(min=1)
    prior_hits = draw_prior_counts(_JEFFREYS_COUNT) * mean_weights
    intersections[1:] += prior_hits
    unions[1:] += prior_hits + draw_prior_counts(_JEFFREYS_COUNT) * mean_weights
    unions[1:] += draw_prior_counts(_UNSEEN_MISS_COUNT)

    is_established = (1 - error_probabilities) @ is_true > 0.5 + error_probabilities.sum() / class_count
    # Any share of the other classes may occur in the frames, too rarely for a question to hit them.
    is_assumed = rng.random((1 + REPLICATE_COUNT, 1, class_count)) < rng.random((1 + REPLICATE_COUNT, 1, 1))
    is_assumed[0] = False
    return (
        (100 * intersections / unions)
        .nan_to_num()
        .where(is_established | torch.from_numpy(is_assumed), torch.nan)
    )
