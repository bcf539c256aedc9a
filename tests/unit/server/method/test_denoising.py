import pytest
import torch
from hypothesis import given

from tests.support.synthetic_tokens import SEEDS
from ucda.common.data.array_ops import compute_argmax_uint8
from ucda.server.method.confusion import Agreement
from ucda.server.method.denoising import Correction, compute_strength_fractions

FINE_GROUPS = ((0,), (1,), (2,))
CELL_COUNTS = torch.full((3,), 1000)


def build_log_probabilities(class_ids, confidence=0.6):
    one_hot = torch.eye(3)[:, class_ids]
    return (one_hot * confidence + (1 - one_hot) * (1 - confidence) / 2).log()


def correct_until_stable(correction, fused_ids, guide_ids, owner_cell_counts):
    """Return the corrected class ids, after every restriction that they call for."""
    log_probabilities = build_log_probabilities(fused_ids)
    while True:
        class_ids = compute_argmax_uint8(correction(log_probabilities, 20 * torch.eye(3)[:, guide_ids]), 0)
        agreement = Agreement(3)
        agreement.add(torch.tensor(fused_ids), class_ids)
        if not (correction := correction.restrict(agreement, torch.tensor(owner_cell_counts))):
            return class_ids.tolist()


def test_strength_falls_with_the_stability_of_the_most_stable_owner():
    def get_fraction(stability):
        fractions = compute_strength_fractions(
            {"a": 0.5, "b": stability}, {"a": FINE_GROUPS, "b": FINE_GROUPS}, 3
        )
        return fractions[0].item()

    assert 1 == get_fraction(0.6) > get_fraction(0.72) > get_fraction(0.8) > get_fraction(1) > 0


def test_stable_owner_of_coarse_classes_lowers_the_strength_only_for_its_typical_classes():
    groups = {"fine": FINE_GROUPS, "coarse": ((0,), (2, 1))}
    fractions = compute_strength_fractions({"fine": 0.5, "coarse": 0.95}, groups, 3)
    assert (fractions < 1).tolist() == [True, False, True]


def test_guide_corrects_a_minority_of_each_class():
    fused_ids = 10 * [0] + 10 * [1] + 10 * [2]
    guide_ids = 8 * [0] + 12 * [1] + 10 * [2]
    correction = Correction.create(torch.full((3,), 0.3), CELL_COUNTS)
    assert correct_until_stable(correction, fused_ids, guide_ids, [10, 10, 10]) == guide_ids


def test_class_that_the_guide_would_erase_is_kept_while_others_are_corrected():
    fused_ids = 10 * [0] + 10 * [1] + 10 * [2]
    guide_ids = 8 * [0] + 12 * [1] + 10 * [0]
    correction = Correction.create(torch.full((3,), 0.3), CELL_COUNTS)
    expected_ids = 8 * [0] + 12 * [1] + 10 * [2]
    assert correct_until_stable(correction, fused_ids, guide_ids, [10, 10, 10]) == expected_ids


def test_class_does_not_grow_far_beyond_the_largest_area_that_an_owner_gives_it():
    fused_ids = 20 * [0] + 9 * [1] + [2]
    guide_ids = 10 * [0] + 10 * [2] + 9 * [1] + [2]
    correction = Correction.create(torch.full((3,), 0.3), CELL_COUNTS)
    assert correct_until_stable(correction, fused_ids, guide_ids, [20, 9, 1]) == fused_ids
    assert correct_until_stable(correction, fused_ids, guide_ids, [20, 9, 5]) == guide_ids


def test_class_with_too_few_cells_for_a_prototype_is_unchanged():
    correction = Correction.create(torch.full((3,), 0.3), torch.tensor([1000, 1000, 8]))
    corrected = correction(build_log_probabilities([1, 2]), 20 * torch.eye(3)[:, [0, 0]])
    assert corrected.argmax(0).tolist() == [0, 2]


@given(seed=SEEDS)
def test_correction_gives_distributions_with_bounded_odds_and_keeps_void_cells(seed):
    torch.manual_seed(seed)
    log_probabilities = torch.randn(3, 50).log_softmax(0).index_fill(1, torch.tensor(0), -torch.inf)
    corrected = Correction.create(torch.full((3,), 0.3), CELL_COUNTS)(
        log_probabilities, 99 * torch.randn(3, 50)
    )
    assert corrected.sum(0).tolist() == pytest.approx([0] + 49 * [1], abs=1e-5)
    shifts = (corrected.log() - log_probabilities)[:, 1:]
    assert (shifts.amax(0) - shifts.amin(0)).max() == pytest.approx(0.3 * 18, abs=1e-3)
