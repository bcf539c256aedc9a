import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.support.synthetic_tokens import CLASS_NAMES, add_label_noise, generate_labelled_tokens
from ucda.common.data.classes import ClassSet
from ucda.common.data.supervision import VOID
from ucda.server.method.confusion import Agreement, ConfusionMatrix


def test_iou_excludes_absent_classes_and_counts_abstentions_as_false_negatives():
    confusion = ConfusionMatrix(ClassSet(classes=["a", "b", "c"]))
    confusion.add(torch.tensor([0, 0, 1, 1, VOID]).byte(), torch.tensor([0, 2, 1, VOID, 0]).byte())
    assert confusion.compute_iou() == {"a": 50, "b": 50, "c": None}
    assert confusion.compute_miou() == 50


@given(arrays(np.uint8, (2, 5, 7), elements=st.sampled_from([0, 1, 10, 255])))
def test_run_length_counts_equal_per_pixel_counts(camvid11, masks):
    confusion = ConfusionMatrix(camvid11)
    confusion.add(*torch.from_numpy(masks))
    expected_counts = np.zeros((256, 256), np.int64)
    for true_id, predicted_id in masks.reshape(2, -1).T:
        expected_counts[true_id, predicted_id] += 1
    assert np.array_equal(confusion.counts, expected_counts)


def test_collapse_is_reported_for_lost_classes_or_low_kappa():
    previous_ids, _ = generate_labelled_tokens(0)

    def describe_collapse(current_ids):
        agreement = Agreement(5)
        agreement.add(previous_ids, current_ids)
        return agreement.describe_collapse(CLASS_NAMES)

    assert describe_collapse(add_label_noise(previous_ids)) is None
    assert (
        describe_collapse(previous_ids.clamp(max=2)) == "sign, pole fell below 10% of the previous frequency"
    )
    assert "previous pseudo-labels is too low" in describe_collapse(add_label_noise(previous_ids, 0.9))
