import pytest
import torch
from hypothesis import given
from torch.nn.functional import avg_pool2d, interpolate

from tests.support.synthetic_tokens import SEEDS
from ucda.common.models.edge_filter import align_to_edges


@pytest.mark.parametrize("edge_column", [13, 14, 15, 17, 18, 19])
def test_boundary_moves_onto_the_colour_edge(edge_column):
    torch.manual_seed(0)
    is_right = (torch.arange(32) >= edge_column).expand(32, 32)
    images = 2 * is_right.float() + 0.05 * torch.randn(1, 3, 32, 32)
    score = avg_pool2d((torch.arange(32) - 15.5).expand(1, 1, 32, 32) / 4, 4)
    logits = torch.cat([-score, score], 1)
    assert not torch.equal(interpolate(logits, (32, 32), mode="bilinear").argmax(1)[0], is_right)
    assert torch.equal(align_to_edges(logits, images).argmax(1)[0], is_right)


@given(seed=SEEDS)
def test_result_is_a_distribution_that_excludes_masked_classes_and_commutes_with_a_flip(seed):
    torch.manual_seed(seed)
    logits = torch.randn(2, 3, 4, 5).index_fill(1, torch.tensor(0), -1e4)
    images = torch.randn(2, 3, 16, 20)
    probabilities = align_to_edges(logits, images).exp()
    torch.testing.assert_close(probabilities.sum(1), torch.ones(2, 16, 20))
    assert probabilities[:, 0].max() < 1e-15
    torch.testing.assert_close(align_to_edges(logits.flip(-1), images.flip(-1)).exp().flip(-1), probabilities)
