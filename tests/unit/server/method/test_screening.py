import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.synthetic_tokens import CLASS_NAMES, SEEDS, add_label_noise, generate_labelled_tokens
from ucda.common.errors import UserError
from ucda.server.method.screening import OwnerPredictions, screen_owners

SINGLETON_GROUPS = tuple((class_id,) for class_id in range(5))
FAULTY_PREDICTORS = {
    "constant": lambda labels: torch.ones_like(labels),
    "random": lambda labels: torch.randint_like(labels, 5),
    "permuted": lambda labels: (labels + 1) % 5,
    "swapped": lambda labels: torch.tensor([0, 1, 2, 4, 3])[labels],
}


def create_faulty_predictions(fault, labels):
    return OwnerPredictions(SINGLETON_GROUPS, FAULTY_PREDICTORS[fault](labels))


@given(SEEDS, st.lists(st.sampled_from(list(FAULTY_PREDICTORS)), max_size=2))
def test_up_to_two_faulty_owners_are_excluded_by_three_valid_owners(seed, faults):
    labels, _ = generate_labelled_tokens(seed)
    valid = {
        f"valid {index}": OwnerPredictions(SINGLETON_GROUPS, add_label_noise(labels)) for index in range(3)
    }
    faulty = {
        f"faulty {index}": create_faulty_predictions(fault, labels) for index, fault in enumerate(faults)
    }
    assert screen_owners(valid | faulty, CLASS_NAMES).keys() == faulty.keys()


def test_two_contradicting_owners_raise_unless_one_is_constant():
    labels, _ = generate_labelled_tokens(0)
    valid = {"a": OwnerPredictions(SINGLETON_GROUPS, labels)}
    with pytest.raises(UserError, match="a, b contradict each other"):
        screen_owners(valid | {"b": create_faulty_predictions("permuted", labels)}, CLASS_NAMES)
    excluded = screen_owners(valid | {"b": create_faulty_predictions("constant", labels)}, CLASS_NAMES)
    assert excluded == {"b": "predicts one class everywhere"}


def test_coarse_partial_and_abstaining_owners_are_not_excluded():
    labels, _ = generate_labelled_tokens(0)
    predictions = {
        "complete": OwnerPredictions(SINGLETON_GROUPS, add_label_noise(labels)),
        "coarse": OwnerPredictions(((0, 1), (2, 3, 4)), (add_label_noise(labels) > 1).long()),
        "partial": OwnerPredictions(
            SINGLETON_GROUPS[:3], add_label_noise(labels).masked_fill(labels > 2, 0).clamp(max=2)
        ),
        "abstaining": OwnerPredictions(SINGLETON_GROUPS[3:], (labels - 3).clamp(min=-1)),
    }
    assert screen_owners(predictions, CLASS_NAMES) == {}
