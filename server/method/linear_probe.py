"""Closed-form linear models that predict pseudo-labels from a foundation model's features.

Shapes use N tokens, D channels and C classes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_RIDGE_PENALTY = 0.01
_SHRINKAGE = 0.15


@dataclass(frozen=True)
class Moments:
    """Sufficient statistics. They are sums over tokens, so any number of images can be pooled exactly.

    They are on the CPU, whichever device the tokens are on.
    """

    features: Tensor
    """Σ x xᵀ, (D + 1, D + 1), where x is a token's features followed by a constant 1."""
    labels: Tensor
    """Σ x tᵀ, (D + 1, C), where t is the fraction of the token that each class covers."""
    squares: Tensor
    """Σ t², (C,), the sum of the squared class fractions."""

    @property
    def count(self) -> Tensor:
        return self.features[-1, -1]

    @property
    def mean(self) -> Tensor:
        return self.features[-1, :-1] / self.count

    @property
    def covariance(self) -> Tensor:
        return self.features[:-1, :-1] / self.count - self.mean.outer(self.mean)


def _append_constant(tokens: Tensor) -> Tensor:
    return torch.nn.functional.pad(tokens, (0, 1), value=1.0)


def compute_feature_moments(tokens: Tensor) -> Tensor:
    """Return `Moments.features` for `tokens` (N, D)."""
    return (_append_constant(tokens).T @ _append_constant(tokens)).cpu().double()


def compute_label_moments(tokens: Tensor, class_fractions: Tensor) -> Tensor:
    """Return `Moments.labels` for `tokens` (N, D) and their `class_fractions` (N, C)."""
    return (_append_constant(tokens).T @ class_fractions).cpu().double()


def compute_probe_r2(moments: Moments) -> Tensor:
    """Return R² (C,): the fraction of each class's variance that a ridge regression on features explains.

    Pseudo-labels that follow the image content can be explained, and a model's gross errors cannot.
    A class that covers less than one token in total scores 0.
    """
    class_frequencies = moments.labels[-1] / moments.count
    cross_covariance = moments.labels[:-1] / moments.count - moments.mean.outer(class_frequencies)
    covariance = moments.covariance
    variance = moments.squares / moments.count - class_frequencies**2
    weights = torch.linalg.solve(covariance + _RIDGE_PENALTY * torch.eye(len(covariance)), cross_covariance)
    explained_variance = 2 * (weights * cross_covariance).sum(0) - (weights * (covariance @ weights)).sum(0)
    return torch.where(variance * moments.count > 1, explained_variance / variance, 0).float()


@dataclass(frozen=True)
class LinearDiscriminant:
    """Linear discriminant analysis: one prototype per class in feature space, with a shared covariance.

    A classifier trained on the pseudo-labels would also learn their omissions. A class mean barely moves
    when most of a rare class is mislabelled as a common one, so this model recovers the rest of that class.
    """

    weights: Tensor
    """The weight matrix (D, C)."""
    bias: Tensor

    @classmethod
    def fit(cls, moments: Moments) -> "LinearDiscriminant":
        class_counts = moments.labels[-1].clamp(min=1e-9)
        total_covariance = moments.covariance
        prior = class_counts / class_counts.sum()
        prototypes = (moments.labels[:-1] - moments.mean.outer(moments.labels[-1])) / class_counts
        within_covariance = total_covariance - (prototypes * prior) @ prototypes.T
        within_covariance += (_SHRINKAGE * total_covariance.diagonal().mean() + 1e-9) * torch.eye(
            len(total_covariance)
        )
        weights = torch.linalg.solve(within_covariance, prototypes)
        bias = prior.log() - (prototypes * weights).sum(0) / 2 - moments.mean @ weights
        return cls(weights.float(), bias.float())

    def __call__(self, tokens: Tensor) -> Tensor:
        """Return the logits (N, C) of `tokens` (N, D)."""
        return tokens @ self.weights.to(tokens.device) + self.bias.to(tokens.device)
