import torch
from hypothesis import given
from torch.nn.functional import one_hot, pad
from torch.testing import assert_close

from tests.support.synthetic_tokens import SEEDS, add_label_noise, generate_labelled_tokens
from ucda.server.method.linear_probe import (
    LinearDiscriminant,
    Moments,
    compute_feature_moments,
    compute_label_moments,
    compute_probe_r2,
)


def compute_moments(tokens, class_ids, class_count):
    class_fractions = one_hot(class_ids, class_count).float()
    return Moments(
        compute_feature_moments(tokens),
        compute_label_moments(tokens, class_fractions),
        class_fractions.square().sum(0).double(),
    )


@given(SEEDS)
def test_probe_r2_matches_least_squares_regression(seed):
    labels, tokens = generate_labelled_tokens(seed)
    pseudo_labels = add_label_noise(labels, 0.4)
    inputs = pad(tokens, (0, 1), value=1.0).double()
    targets = one_hot(pseudo_labels, 5).double()
    residuals = targets - inputs @ torch.linalg.lstsq(inputs, targets).solution
    r2 = compute_probe_r2(compute_moments(tokens, pseudo_labels, 6))
    assert_close(r2[:5].double(), 1 - residuals.var(0) / targets.var(0), atol=2e-3, rtol=0)
    assert r2[5] == 0
    assert (r2[:5] < compute_probe_r2(compute_moments(tokens, labels, 5))).all()


@given(SEEDS)
def test_discriminant_recovers_a_mostly_mislabelled_class(seed):
    labels, tokens = generate_labelled_tokens(seed)
    pseudo_labels = labels.masked_fill((labels == 3) & (torch.rand(len(labels)) < 0.7), 0)
    predictions = LinearDiscriminant.fit(compute_moments(tokens, pseudo_labels, 6))(tokens).argmax(-1)
    assert (predictions[labels == 3] == 3).float().mean() > 0.8
    assert (predictions == labels).float().mean() > 0.97 and (predictions < 5).all()
