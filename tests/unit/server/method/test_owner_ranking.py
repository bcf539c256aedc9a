import pytest
import torch
from hypothesis import given
from torch.nn.functional import one_hot

from tests.support.synthetic_tokens import SEEDS, add_label_noise, generate_labelled_tokens
from ucda.server.method.confusion import Agreement
from ucda.server.method.linear_probe import compute_feature_moments, compute_label_moments
from ucda.server.method.owner_ranking import OwnerMoments, compute_relative_fit, compute_weighted_iou

FINE_GROUPS = tuple((class_id,) for class_id in range(5))
COARSE_GROUPS = ((0,), (1, 2, 3, 4))


def create_moments(features, group_ids, groups):
    fractions = one_hot(group_ids, len(groups)).float()
    label_moments = compute_label_moments(features, fractions)
    return OwnerMoments(
        groups, compute_feature_moments(features), label_moments, (fractions.T @ fractions).double()
    )


@given(seed=SEEDS)
def test_merged_r2_equals_the_r2_of_merged_labels(seed):
    labels, features = generate_labelled_tokens(seed)
    merged_r2 = create_moments(features, labels, FINE_GROUPS).compute_r2([0, 1, 1, 1, 1])
    expected = create_moments(features, labels.clamp(max=1), COARSE_GROUPS).compute_r2()
    torch.testing.assert_close(merged_r2, expected, atol=1e-4, rtol=0)


@given(seed=SEEDS)
def test_noisy_owner_does_not_win_by_having_coarse_classes(seed):
    labels, features = generate_labelled_tokens(seed)
    # The accurate owner errs only among the rare classes, which lowers its own mean R².
    accurate_ids = torch.where(labels >= 3, torch.randint_like(labels, 3, 5), labels)
    moments = {
        "accurate": create_moments(features, accurate_ids, FINE_GROUPS),
        "coarse": create_moments(features, add_label_noise(labels, 0.06).clamp(max=1), COARSE_GROUPS),
    }
    assert moments["coarse"].compute_r2().mean() > moments["accurate"].compute_r2().mean()
    relative_fit = compute_relative_fit(moments)
    assert relative_fit["accurate"] == 1 and relative_fit["coarse"] < 0.95


def test_owners_without_a_shared_class_have_the_same_weight():
    labels, features = generate_labelled_tokens(0)
    group_ids = labels.clamp(max=1)
    moments = {
        "a": create_moments(features, group_ids, ((0,), (1,))),
        "b": create_moments(features, add_label_noise(group_ids), ((2,), (3,))),
    }
    assert compute_relative_fit(moments) == {"a": 1, "b": 1}


def test_weighted_iou_discounts_a_class_of_a_few_cells():
    agreement = Agreement(4)
    first = torch.tensor(5000 * [0, 1] + [2])
    agreement.add(first, first.clamp(max=1))
    assert agreement.iou.nanmean() == pytest.approx(2 / 3, abs=0.01)
    assert 0.9 < compute_weighted_iou(agreement) < 1
