"""The vectorised implementation of Eq. 1-10 against the reference one, in values and gradients."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.support import reference
from ucda.common.data.class_map import ClassMap
from ucda.common.data.prototypes import Prototypes
from ucda.common.data.supervision import VOID, Supervision
from ucda.common.training.losses import compute_collaborative_loss
from ucda.server.method.fusion import Prediction, compute_reliability, fuse_predictions

CELL_COUNT = 14
SEEDS = st.integers(0, 10_000)
CLASS_COUNTS = st.integers(2, 6)
ALL_UNCERTAIN_THRESHOLD = 1.1


def create_random_logits(seed, *shape):
    return 3 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def fuse_logits(logits_by_owner):
    abstentions = torch.zeros(CELL_COUNT, dtype=torch.bool)
    membership = torch.eye(logits_by_owner.shape[-1])
    predictions = [Prediction(logits, abstentions, membership) for logits in logits_by_owner]
    prototype_bank = [Prototypes.from_logits(logits) for logits in logits_by_owner]
    return fuse_predictions(predictions, prototype_bank, "cosine")


def assert_same_loss_and_gradient(logits, compute_loss, compute_expected_loss):
    float_logits = logits.clone().requires_grad_()
    double_logits = logits.double().requires_grad_()
    loss = compute_loss(float_logits)
    expected_loss = compute_expected_loss(double_logits)
    loss.backward()
    expected_loss.backward()
    assert_close(loss.double(), expected_loss, rtol=1e-4, atol=1e-6)
    assert_close(float_logits.grad.double(), double_logits.grad, rtol=1e-4, atol=1e-6)


@given(SEEDS, CLASS_COUNTS, st.integers(0, CELL_COUNT))
def test_eq1_prototypes_summed_over_shards_match_reference(seed, class_count, split_index):
    logits = create_random_logits(seed, CELL_COUNT, class_count)
    prototypes = Prototypes.from_logits(logits[:split_index]) + Prototypes.from_logits(logits[split_index:])
    expected_prototypes = reference.compute_prototypes(logits.double())
    assert prototypes.counts.nonzero().flatten().tolist() == list(expected_prototypes)
    for class_id, expected_mean in expected_prototypes.items():
        assert_close(prototypes.means[class_id], torch.stack(expected_mean).float())


@given(SEEDS, CLASS_COUNTS)
def test_eq2_reliability_matches_reference(seed, class_count):
    logits = create_random_logits(seed, CELL_COUNT, class_count)
    prototypes = reference.compute_prototypes(logits.double())
    reliabilities = compute_reliability(logits, Prototypes.from_logits(logits))
    for cell, positive, negative in zip(logits.double(), *reliabilities, strict=True):
        positive_class = reference.find_argmax(cell)
        negative_class = reference.find_argmin(cell, list(prototypes))
        assert_close(positive, reference.compute_reliability(cell, prototypes[positive_class]).float())
        assert_close(negative, reference.compute_reliability(cell, prototypes[negative_class]).float())


@given(SEEDS, CLASS_COUNTS, st.integers(1, 4))
def test_eq3_owner_selection_matches_reference(seed, class_count, owner_count):
    logits_by_owner = create_random_logits(seed, owner_count, CELL_COUNT, class_count)
    fused = fuse_logits(logits_by_owner)
    supervision = fused.build_supervision(ALL_UNCERTAIN_THRESHOLD)
    selections = reference.select_owners(logits_by_owner.double())
    assume(selections)
    positive_owners, _, positive_logits, negative_logits = zip(*selections, strict=True)
    assert fused.weights.argmax(0).tolist() == list(positive_owners)
    assert supervision.label.tolist() == [reference.find_argmax(cell) for cell in positive_logits]
    assert_close(supervision.positive, torch.stack(positive_logits).softmax(-1).float())
    assert_close(supervision.negative, torch.stack(negative_logits).softmax(-1).float())


@given(SEEDS, CLASS_COUNTS)
def test_eq4_source_loss_matches_reference(seed, class_count):
    labels = create_random_logits(seed + 1, 2, 7, class_count).argmax(-1)
    mask = labels.repeat_interleave(4, 0).repeat_interleave(4, 1).byte()
    supervision = Supervision.from_mask(mask, class_count)
    assert_same_loss_and_gradient(
        create_random_logits(seed, 2, 7, class_count),
        lambda logits: compute_collaborative_loss(logits, supervision, 1, 0, 0),
        lambda logits: reference.compute_source_loss(logits.flatten(0, 1), labels.flatten()),
    )


@pytest.mark.parametrize("loss_weights", [(0.8, 0.1, 0.1), (1, 0, 0), (0, 1, 0), (0, 0, 1)])
@given(SEEDS, CLASS_COUNTS, st.sampled_from([0, 0.6, 0.8, ALL_UNCERTAIN_THRESHOLD]))
def test_eq5_to_eq10_collaborative_loss_matches_reference(loss_weights, seed, class_count, threshold):
    logits_by_owner = create_random_logits(seed, 3, CELL_COUNT, class_count)
    supervision = fuse_logits(logits_by_owner).build_supervision(threshold)
    selections = reference.select_owners(logits_by_owner.double())
    assume(selections)
    assert_same_loss_and_gradient(
        create_random_logits(seed + 1, CELL_COUNT, class_count),
        lambda logits: compute_collaborative_loss(logits, supervision, *loss_weights),
        lambda logits: reference.compute_collaborative_loss(logits, selections, threshold, *loss_weights),
    )


def test_eq8_gradient_is_accurate_for_saturated_logits():
    logits_by_owner = create_random_logits(0, 2, CELL_COUNT, 3)
    supervision = fuse_logits(logits_by_owner).build_supervision(ALL_UNCERTAIN_THRESHOLD)
    selections = reference.select_owners(logits_by_owner.double())
    assert_same_loss_and_gradient(
        torch.tensor([15.0, 0, 0]).repeat(CELL_COUNT, 1),
        lambda logits: compute_collaborative_loss(logits, supervision, 0, 0, 1),
        lambda logits: reference.compute_collaborative_loss(
            logits, selections, ALL_UNCERTAIN_THRESHOLD, 0, 0, 1
        ),
    )


def test_gradient_reaches_finer_classes_through_merge_logits():
    class_map = ClassMap(groups=((0,), (1,)), channels=((0, 2), (1,)))
    supervision = Supervision.from_mask(torch.zeros(4, 4, dtype=torch.uint8), 2)
    assert_same_loss_and_gradient(
        create_random_logits(0, 3, 1, 1),
        lambda logits: compute_collaborative_loss(
            class_map.merge_logits(logits).movedim(0, -1), supervision, 1, 0, 0
        ),
        lambda logits: -logits.softmax(0)[[0, 2]].sum().log(),
    )


def test_all_void_batch_has_zero_loss_and_gradient():
    logits = create_random_logits(0, 2, 2, 3).requires_grad_()
    supervision = Supervision.from_mask(torch.full((8, 8), VOID, dtype=torch.uint8), 3)
    loss = compute_collaborative_loss(logits, supervision, 0.8, 0.1, 0.1)
    loss.backward()
    assert loss == 0
    assert not logits.grad.any()
