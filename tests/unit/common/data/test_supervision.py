import torch
from torch.testing import assert_close

from tests.support.random_supervision import create_random_supervision
from ucda.common.data.class_map import build_membership_matrix
from ucda.common.data.supervision import VOID, Supervision


def test_gather_cells_keeps_probabilities_aligned_with_cells():
    torch.manual_seed(0)
    supervision = create_random_supervision(3, (5, 6), 0.5)
    dense_positive = torch.zeros(5, 6, 3)
    dense_positive[supervision.uncertain] = supervision.positive
    flipped_crop = supervision.gather_cells(torch.arange(30).view(5, 6)[1:4, 2:].flip(1))
    assert torch.equal(flipped_crop.label, supervision.label[1:4, 2:].flip(1))
    assert torch.equal(flipped_crop.positive, dense_positive[1:4, 2:].flip(1)[flipped_crop.uncertain])


def test_project_onto_groups_sums_grouped_classes_and_voids_missing_classes():
    probabilities = torch.tensor([[0.4, 0.2, 0.2, 0.2], [0.1, 0.1, 0.1, 0.7]])
    supervision = Supervision(
        torch.tensor([0, 3, 2, 3], dtype=torch.uint8),
        torch.tensor([True, True, False, False]),
        probabilities,
        probabilities.flip(0),
    )
    projected = supervision.project_onto_groups(build_membership_matrix(((0,), (1, 2)), 4))
    assert projected.label.tolist() == [0, VOID, 1, VOID]
    assert projected.uncertain.tolist() == [True, False, False, False]
    assert_close(projected.positive, torch.tensor([[0.5, 0.5]]))
    assert_close(projected.negative, torch.tensor([[1 / 3, 2 / 3]]))
