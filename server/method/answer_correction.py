"""Spreading a review's answers to similar pixels, by kernel logistic regression on a student's logits.

Shapes use N answers, D feature channels and C classes.
"""

from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize, pad

_KERNEL_VARIANCE = 16
_MAX_CENTRES = 2000
_JITTER = 1e-3
_MAX_ITERATIONS = 100
# The floor lets answers teach a class that the student has ruled out.
_MIN_LOG_PROBABILITY = -12


def _compute_kernel(first: Tensor, second: Tensor) -> Tensor:
    """An RBF kernel on the unit sphere."""
    return _KERNEL_VARIANCE * (normalize(first) @ normalize(second).T - 1).exp()


def _recalibrate_logits(logits: Tensor, scale: Tensor, class_matrix: Tensor) -> Tensor:
    log_probabilities = logits.log_softmax(-1).clamp(min=_MIN_LOG_PROBABILITY)
    return scale * log_probabilities + pad((log_probabilities / 2).exp(), (0, 1), value=1) @ class_matrix


@dataclass(frozen=True)
class AnswerCorrection:
    """The corrected logits are `recalibrate_logits` plus `compute_offsets`."""

    scale: Tensor
    class_matrix: Tensor
    """(C + 1, C). It corrects what the student confuses everywhere."""
    feature_mean: Tensor
    centres: Tensor
    coefficients: Tensor

    @classmethod
    def fit(cls, logits: Tensor, features: Tensor, answer_ids: Tensor) -> "AnswerCorrection":
        """Maximise the posterior. The answers are not weighted, since mIoU values rare classes as they do."""
        class_count = logits.shape[1]
        feature_mean = features.mean(0)
        centres = features[:: ceil(len(features) / _MAX_CENTRES)] - feature_mean
        covariance = _compute_kernel(centres, centres).double() + _JITTER * torch.eye(len(centres))
        whitening = torch.linalg.inv(torch.linalg.cholesky(covariance)).T.float()
        basis = _compute_kernel(features - feature_mean, centres) @ whitening

        scale = torch.ones((), requires_grad=True)
        class_matrix = torch.zeros(class_count + 1, class_count, requires_grad=True)
        basis_weights = torch.zeros(len(centres), class_count, requires_grad=True)
        optimiser = torch.optim.LBFGS(
            [scale, class_matrix, basis_weights], max_iter=_MAX_ITERATIONS, line_search_fn="strong_wolfe"
        )

        def compute_loss() -> Tensor:
            optimiser.zero_grad()
            corrected = _recalibrate_logits(logits, scale, class_matrix) + basis @ basis_weights
            penalty = 10 * (scale - 1) ** 2 + class_matrix.square().sum() + basis_weights.square().sum()
            loss = cross_entropy(corrected, answer_ids, reduction="sum") + penalty / 2
            loss.backward()
            return loss

        optimiser.step(compute_loss)
        coefficients = whitening @ basis_weights.detach()
        return cls(scale.detach(), class_matrix.detach(), feature_mean, centres, coefficients)

    def recalibrate_logits(self, logits: Tensor) -> Tensor:
        return _recalibrate_logits(logits, self.scale, self.class_matrix)

    def compute_offsets(self, features: Tensor) -> Tensor:
        """Return the logit offsets (tokens, C) for `features` (tokens, D)."""
        return _compute_kernel(features - self.feature_mean, self.centres) @ self.coefficients
