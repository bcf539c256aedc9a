from typing import get_args

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from ucda.common.data.class_map import build_membership_matrix, list_taught_classes
from ucda.common.data.prototypes import Prototypes
from ucda.common.data.supervision import VOID
from ucda.server.method.fusion import (
    FusionRule,
    Prediction,
    complete_probabilities,
    compute_consensus_prototypes,
    fuse_predictions,
)

FUSION_RULES = get_args(FusionRule)


def create_prediction(*cell_probabilities, groups=((0,), (1,), (2,)), abstains=None):
    abstentions = torch.tensor(abstains or [False] * len(cell_probabilities))
    return Prediction(torch.tensor(cell_probabilities).log(), abstentions, build_membership_matrix(groups, 3))


def run_fusion(predictions, rule, prototype_bank=None):
    """Return the supervision, with every non-void cell uncertain, and the owners' weights."""
    prototype_bank = prototype_bank or [
        Prototypes.from_logits(prediction.logits[~prediction.abstains]) for prediction in predictions
    ]
    fused = fuse_predictions(predictions, prototype_bank, rule)
    return fused.build_supervision(threshold=1.1), fused.weights


@pytest.mark.parametrize(
    ("rule", "expected_class_id"), [("vote", 2), ("mean", 1), ("softmax", 0), ("entropy", 1)]
)
def test_baseline_rule_selects_expected_class(rule, expected_class_id):
    predictions = [
        create_prediction([0.70, 0.15, 0.15]),
        create_prediction([0.32, 0.679, 0.001]),
        create_prediction([0.05, 0.45, 0.50]),
        create_prediction([0.05, 0.45, 0.50]),
    ]
    assert run_fusion(predictions, rule)[0].label.tolist() == [expected_class_id]


def test_cosine_rule_compares_direction_and_euclidean_rule_compares_distance():
    predictions = [
        Prediction(torch.tensor([logits]), torch.tensor([False]), torch.eye(3))
        for logits in ([9.0, 0, 0], [0.3, 1, 0])
    ]
    prototype_bank = [Prototypes(torch.eye(3).double(), torch.ones(3).long())] * 2
    assert run_fusion(predictions, "cosine", prototype_bank)[0].label == 0
    assert run_fusion(predictions, "euclidean", prototype_bank)[0].label == 1


def test_class_missing_from_selected_owner_gets_its_probability_from_other_owners():
    partial_prediction = create_prediction([0.999, 0.001], groups=((0,), (1,)))
    full_prediction = create_prediction([0.3, 0.1, 0.6])
    supervision, weights = run_fusion([partial_prediction, full_prediction], "softmax")
    assert weights.flatten().tolist() == [1, 0]
    assert_close(supervision.positive, torch.tensor([[0.3996, 0.0004, 0.6]]))


def test_group_probability_is_split_in_the_ratio_of_finer_owners():
    coarse_prediction = create_prediction([0.2, 0.8], groups=((0,), (1, 2)))
    fine_prediction = create_prediction([0.6, 0.1, 0.3])
    probabilities = complete_probabilities([coarse_prediction, fine_prediction])
    assert_close(probabilities[:, 0], torch.tensor([[0.2, 0.2, 0.6], [0.6, 0.1, 0.3]]))


def test_group_probability_is_split_as_the_more_trusted_finer_owner_does():
    coarse_prediction = create_prediction([0.2, 0.8], groups=((0,), (1, 2)))
    predictions = [coarse_prediction, create_prediction([0.6, 0.1, 0.3]), create_prediction([0.1, 0.8, 0.1])]
    probabilities = complete_probabilities(predictions, torch.tensor([1, 1, 1e-6]))
    assert_close(probabilities[0, 0], torch.tensor([0.2, 0.2, 0.6]))


def test_group_probability_is_split_evenly_where_finer_owners_abstain():
    coarse_prediction = create_prediction([0.2, 0.8], groups=((0,), (1, 2)))
    fine_prediction = create_prediction([0.6, 0.1, 0.3], abstains=[True])
    probabilities = complete_probabilities([coarse_prediction, fine_prediction])
    assert_close(probabilities[0, 0], torch.tensor([0.2, 0.4, 0.4]))


@pytest.mark.parametrize("rule", FUSION_RULES)
def test_abstaining_owner_has_zero_weight(rule):
    confident_prediction = create_prediction([0.98, 0.01, 0.01], [0.98, 0.01, 0.01], abstains=[True, True])
    uncertain_prediction = create_prediction([0.3, 0.4, 0.3], [0.3, 0.4, 0.3], abstains=[False, True])
    supervision, weights = run_fusion([confident_prediction, uncertain_prediction], rule)
    assert supervision.label.tolist() == [1, VOID]
    assert weights.tolist() == [[0, 0], [1, 0]]
    assert_close(supervision.negative, torch.tensor([[0.3, 0.4, 0.3]]))


def test_owner_without_a_prototype_is_not_selected():
    predictions = [create_prediction([0.9, 0.05, 0.05]), create_prediction([0.2, 0.6, 0.2])]
    negated_prototypes = Prototypes(-predictions[1].logits.double().repeat(3, 1), torch.ones(3).long())
    supervision, weights = run_fusion(predictions, "cosine", [Prototypes.create_empty(3), negated_prototypes])
    assert weights.flatten().tolist() == [0, 1]
    assert_close(supervision.negative, torch.tensor([[0.2, 0.6, 0.2]]))


def test_consensus_prototypes_include_only_cells_with_confident_agreement():
    predictions = [
        create_prediction([0.9, 0.05, 0.05], [0.9, 0.05, 0.05], [0.05, 0.9, 0.05]),
        create_prediction([0.85, 0.1, 0.05], [0.05, 0.9, 0.05], [0.2, 0.6, 0.2]),
    ]
    prototype_bank = compute_consensus_prototypes(predictions, 0.8)
    assert [prototypes.counts.tolist() for prototypes in prototype_bank] == [[1, 0, 0]] * 2
    assert_close(prototype_bank[1].means[0], predictions[1].logits[0])


@st.composite
def generate_groups(draw, class_count=5):
    """Generate one owner's class groups. A class with the group index -1 is in no group."""
    index_lists = st.lists(st.integers(-1, 3), min_size=class_count, max_size=class_count)
    group_indices = draw(index_lists.filter(lambda indices: max(indices) >= 0))
    return tuple(
        tuple(class_id for class_id in range(class_count) if group_indices[class_id] == group_index)
        for group_index in set(group_indices) - {-1}
    )


@given(
    st.lists(generate_groups(), min_size=1, max_size=4),
    st.sampled_from(FUSION_RULES),
    st.sampled_from([0, 3, 300]),
)
def test_fused_distributions_sum_to_one_over_taught_classes_for_any_groups(groups_by_owner, rule, scale):
    torch.manual_seed(0)
    taught_mask = build_membership_matrix((tuple(list_taught_classes(groups_by_owner)),), 5)
    predictions = [
        Prediction(
            scale * torch.randn(9, len(groups)),
            torch.rand(9) < 0.2,
            build_membership_matrix(groups, 5) * taught_mask,
        )
        for groups in groups_by_owner
    ]
    supervision, weights = run_fusion(predictions, rule)
    for probabilities in (supervision.positive, supervision.negative):
        assert_close((probabilities * taught_mask).sum(-1), torch.ones(len(probabilities)))
    assert_close(weights.sum(0), (supervision.label != VOID).float())
