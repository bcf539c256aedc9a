from math import ceil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ucda.common.data.supervision import VOID
from ucda.server.method import classmix
from ucda.server.method.classmix import Crops


def create_crops(label, fill_value, has_features):
    """Return crops whose pixels, features and weights all equal `fill_value`."""
    crop_count, row_count, column_count = label.shape
    features = []
    if has_features:
        features.append(torch.full((crop_count, 2, row_count // 2, column_count // 2), float(fill_value)))
    pixels = torch.full((crop_count, 3, 4 * row_count, 4 * column_count), fill_value, dtype=torch.uint8)
    return Crops(pixels, features, label, torch.full(label.shape, float(fill_value)))


@given(st.integers(0, 10**6), st.integers(1, 7), st.booleans())
def test_mix_classes_pastes_half_of_the_classes_with_one_mask(seed, class_count, has_features):
    torch.manual_seed(seed)
    label = torch.randint(class_count + 1, (2, 3, 4)).repeat_interleave(2, 1).repeat_interleave(2, 2)
    label[label == class_count] = VOID
    donor = create_crops(label, 1, has_features)
    context = create_crops(torch.full_like(label, 99), 0, has_features)
    mixed = classmix.mix_classes(donor, context)
    is_pasted = mixed.label != 99
    for donor_label, paste_mask in zip(label, is_pasted, strict=True):
        pasted_class_ids = donor_label[paste_mask].unique()
        assert len(pasted_class_ids) == ceil(len(donor_label[donor_label != VOID].unique()) / 2)
        assert torch.equal(paste_mask, torch.isin(donor_label, pasted_class_ids) & (donor_label != VOID))
    assert torch.equal(mixed.weight.bool(), is_pasted)
    assert torch.equal(mixed.images[:, 0, ::4, ::4].bool(), is_pasted)
    assert all(torch.equal(level[:, 0].bool(), is_pasted[:, ::2, ::2]) for level in mixed.features)


def test_weights_and_schedules_match_the_paper():
    assert classmix.compute_labelled_weight(25, 25_000, 0.99, 0.5) == pytest.approx(0.444, abs=1e-3)
    assert classmix.compute_labelled_weight(68, 25_000, 0.99, 0.5) < 1
    assert classmix.compute_labelled_weight(69, 25_000, 0.99, 0.5) == 1
    assert classmix.compute_mix_weights(0, 0.5, 0.8) == pytest.approx((1, 1))
    assert classmix.compute_mix_weights(2, 0.5, 0.8) == pytest.approx((0.4, 1.6))
    assert [classmix.compute_ema_momentum(step, 0.999) for step in (0, 1, 10**6)] == [0, 0.5, 0.999]
    confidence = torch.tensor([[[0.97, 0.5, 0.9, 0.968]]])
    assert classmix.compute_confident_fraction(confidence, 0.968).unique().tolist() == [0.5]


def test_likelihood_follows_the_confusion_counts_and_defaults_to_the_prior():
    # Class 1 is mostly pseudo-labelled as class 0, and class 2 is in no mask.
    likelihood = classmix.estimate_likelihood(torch.tensor([[1000.0, 0, 0], [900, 100, 0], [0, 0, 0]]), 10)
    assert likelihood.argmax(1).tolist() == [0, 0, 2]
    assert torch.allclose(likelihood.sum(1), torch.ones(3))
