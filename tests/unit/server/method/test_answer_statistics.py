import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import one_hot

from ucda.server.method.answer_correction import AnswerCorrection
from ucda.server.method.answer_statistics import bootstrap_iou, estimate_error_probabilities
from ucda.server.method.intervals import estimate_from_frames, summarise_replicates
from ucda.server.method.question_sampling import compute_cell_probabilities, compute_frame_probabilities

FREQUENCIES = np.array([0.6, 0.3, 0.09, 0.01])
CLASS_NAMES = ["road", "sky", "car", "person", "absent"]


def simulate_review(rng, error_rate):
    """Each predicted class is asked about equally often, and a fifth of it is the next more common class."""
    predicted_ids = rng.integers(4, size=1000)
    answer_ids = np.where(rng.random(1000) < 0.2, np.maximum(0, predicted_ids - 1), predicted_ids)
    answer_ids = np.where(
        rng.random(1000) < error_rate, (answer_ids + rng.integers(1, 4, 1000)) % 4, answer_ids
    )
    weights = torch.from_numpy(FREQUENCIES[predicted_ids])
    answer_ids, predicted_ids = torch.from_numpy(answer_ids), torch.from_numpy(predicted_ids)
    beliefs = (0.8 * one_hot(predicted_ids, 4) + 0.2 * one_hot((predicted_ids - 1).clamp(min=0), 4))[:, None]
    errors = estimate_error_probabilities(answer_ids, predicted_ids, beliefs)
    iou = bootstrap_iou(answer_ids, predicted_ids[:, None], weights, errors, 4)
    return summarise_replicates("model", iou[:, 0], CLASS_NAMES[:4])


@pytest.mark.parametrize("error_rate", [0, 0.03])
def test_interval_holds_the_true_miou(error_rate):
    hits = FREQUENCIES * [1, 0.8, 0.8, 0.8]
    true_miou = 100 * np.mean(hits / (FREQUENCIES + np.append(0.2 * FREQUENCIES[1:], 0)))
    rng = np.random.default_rng(0)
    intervals = np.array([simulate_review(rng, error_rate).interval for _ in range(30)])
    assert ((intervals[:, 0] <= true_miou) & (true_miou <= intervals[:, 1])).sum() >= 26
    assert np.median(np.diff(intervals)) < 15


def test_interval_allows_for_classes_that_no_answer_names():
    class_ids = torch.arange(999) % 3
    iou = bootstrap_iou(class_ids, class_ids[:, None], torch.ones(999), torch.zeros(999), 5)
    estimate = summarise_replicates("model", iou[:, 0], CLASS_NAMES)
    assert estimate.miou == 100
    assert estimate.interval[0] < 60  # the mIoU if both other classes occur, and are missed


def test_few_correct_answers_give_a_wide_interval():
    class_ids = torch.tensor([0, 0, 0, 1, 1, 1])
    iou = bootstrap_iou(class_ids, class_ids[:, None], torch.ones(6), torch.zeros(6), 2)
    estimate = summarise_replicates("model", iou[:, 0], CLASS_NAMES[:2])
    assert estimate.miou == 100
    assert estimate.interval[0] < 70


@given(st.integers(0, 2**16), st.integers(1, 12), st.integers(2, 12))
def test_every_cell_that_is_not_ignored_can_be_drawn(seed, height, width):
    generator = torch.Generator().manual_seed(seed)
    labels = (
        one_hot(torch.randint(4, (height, width), generator=generator), 4)[..., :3].permute(2, 0, 1).float()
    )
    is_ignored = torch.rand(height, width, generator=generator) < 0.3
    is_ignored[0, 0] = False
    probabilities = compute_cell_probabilities(labels, None, torch.tensor([0.9, 0.1, 0]), is_ignored)
    assert float(probabilities.sum()) == pytest.approx(1)
    assert torch.equal(probabilities == 0, is_ignored)


def test_frame_with_a_rare_class_is_drawn_more_often():
    probabilities = compute_frame_probabilities(
        torch.tensor([[100, 0], [98, 2], [0, 0]]), torch.full((3,), 100)
    )
    assert probabilities[1] > 2 * probabilities[0] > 2 * probabilities[2] > 0


def test_frame_intervals_need_five_frames():
    overlaps = torch.tensor([[[index, 0], [10, 1], [10, 0]] for index in range(8)])
    overlaps[0, :, 1] = 1
    estimate = estimate_from_frames("model", overlaps, ["common", "rare"])
    assert estimate.iou == {"common": 35, "rare": 12.5}
    assert list(estimate.iou_intervals) == ["common"]
    assert estimate_from_frames("model", overlaps[:4], ["common", "rare"]).interval is None


def test_correction_spreads_to_similar_features_only():
    generator = torch.Generator().manual_seed(0)
    cluster_ids = torch.arange(600) % 3
    features = torch.eye(8)[cluster_ids] + 0.1 * torch.randn(600, 8, generator=generator)
    logits = 3.0 * one_hot(cluster_ids.clamp(max=1), 3)
    correction = AnswerCorrection.fit(logits[:60], features[:60], cluster_ids[:60])
    corrected = correction.recalibrate_logits(logits) + correction.compute_offsets(features)
    assert torch.equal(corrected.argmax(1), cluster_ids)
