from dataclasses import replace
from math import log, sqrt
from statistics import median

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize

from ucda.server.method.selection import (
    CandidatePool,
    build_vocabulary,
    compute_class_statistics,
    compute_embedding,
    compute_selection_metrics,
    compute_word_frequencies,
    rank_images,
)

METHODS = ["coverage", "rdkc", "k-centre", "entropy", "random"]


def create_random_pool(seed, image_count=30):
    torch.manual_seed(seed)
    area = (3 * torch.randn(image_count, 5)).softmax(1)
    word_frequencies = (3 * torch.randn(image_count, 12)).softmax(1)
    embeddings = normalize(torch.randn(image_count, 6) + 1)
    confidence = torch.rand(image_count, 5)
    entropy = torch.rand(image_count)
    return CandidatePool(embeddings, area, confidence, entropy, word_frequencies)


def compute_reference_ranking(pool, budget):
    """A scalar implementation of RDKC, as the paper states it."""
    embeddings = pool.embeddings.double()
    image_count, class_count = pool.area.shape
    indices = range(image_count)
    area = pool.area.tolist()
    neighbour_distances = [
        sorted(float((embeddings[i] - embeddings[j]).square().sum()) for j in indices if j != i)[:20]
        for i in indices
    ]
    densities = [1 / (sum(distances) / len(distances) + 1e-6) for distances in neighbour_distances]
    density_weights = [min(1, max(0.3, density / (density + median(densities)))) for density in densities]
    inverse_frequencies = [
        image_count / sum(row[class_id] for row in area) for class_id in range(class_count)
    ]
    rarities = [
        sum(
            inverse_frequencies[class_id] * float(pool.confidence[i, class_id]) * sqrt(fraction)
            for class_id, fraction in enumerate(area[i])
            if fraction >= 5e-4
        )
        for i in indices
    ]
    rarity_range = max(rarities) - min(rarities)
    rarity_weights = [1 + 0.5 * (rarity - min(rarities)) / rarity_range for rarity in rarities]
    ranking = [min(indices, key=lambda i: float(embeddings[i] @ embeddings.mean(0)))]

    def compute_score(index):
        distance = min(1 - float(embeddings[index] @ embeddings[selected]) for selected in ranking)
        return distance * density_weights[index] * rarity_weights[index]

    while len(ranking) < budget:
        ranking.append(max(indices, key=compute_score))
    return ranking


@pytest.mark.parametrize("seed", range(4))
def test_rdkc_matches_the_reference_implementation(seed):
    pool = create_random_pool(seed)
    assert list(rank_images(pool, "rdkc", 12)) == compute_reference_ranking(pool, 12)


@given(st.integers(0, 10**6), st.sampled_from(METHODS), st.integers(1, 12), st.integers(1, 11))
def test_ranking_is_independent_of_budget_and_rounds(seed, method, image_count, first_budget):
    pool = create_random_pool(seed, image_count)
    first_budget = min(first_budget, image_count)
    full_ranking = list(rank_images(pool, method, image_count))
    assert sorted(full_ranking) == list(range(image_count))
    first_round = list(rank_images(pool, method, first_budget))
    assert first_round == full_ranking[:first_budget]
    second_round = list(rank_images(pool, method, image_count - first_budget, first_round))
    assert second_round == full_ranking[first_budget:]


@pytest.mark.parametrize("method", METHODS)
def test_identical_images_are_each_selected_once(method):
    columns = vars(create_random_pool(0, 5)).values()
    pool = CandidatePool(*(column[:1].expand_as(column) for column in columns))
    assert sorted(rank_images(pool, method, 5)) == list(range(5))


def test_coverage_prefers_words_absent_from_the_labelled_images():
    word_frequencies = torch.tensor([[0.5, 0.5, 0], [0.5, 0.5, 0], [0.5, 0.49, 0.01], [1, 0, 0]])
    pool = replace(create_random_pool(0, 4), word_frequencies=word_frequencies)
    assert list(rank_images(pool, "coverage", 1, [0])) == [2]


def test_vocabulary_allocates_words_to_a_rare_class():
    torch.manual_seed(0)
    class_ids = (torch.arange(2000) < 20).long()
    tokens = torch.eye(8)[class_ids] + 0.05 * torch.randn(2000, 8)
    words = build_vocabulary(tokens, class_ids, 2)
    assert len(words) == 32
    assert compute_word_frequencies(tokens, words)[16:].sum() == pytest.approx(0.01)


def test_embedding_pools_each_layer_globally_and_over_eight_regions():
    layer = torch.rand(5, 4, 8)
    regions = (compute_embedding([layer, 100 * layer]) * sqrt(18)).view(2, 5, 9)
    assert torch.allclose(regions[0], regions[1], atol=1e-6)
    assert torch.allclose(regions[0, :, 0], normalize(layer.mean((1, 2)), dim=0))
    assert torch.allclose(regions[0, :, 8], normalize(layer[:, 2:, 6:].mean((1, 2)), dim=0))


def test_class_statistics_give_area_and_mean_confidence():
    probabilities = torch.tensor([[0.9, 0.1, 0], [0.7, 0.3, 0], [0.4, 0.6, 0]])
    area, confidence, _ = compute_class_statistics(probabilities)
    assert area.tolist() == pytest.approx([2 / 3, 1 / 3, 0])
    assert confidence.tolist() == pytest.approx([0.8, 0.6, 0])


def test_selection_metrics_give_entropy_enrichment_and_diversity():
    area = torch.tensor([[1, 0, 0], [0, 0.992, 0.008], [1, 0, 0], [1, 0, 0]])
    metrics = compute_selection_metrics(CandidatePool(torch.eye(4), area, area, area[:, 0], area), [0, 1])
    entropy = -sum(frequency * log(frequency) for frequency in (0.5, 0.496, 0.004))
    assert metrics == pytest.approx({"class_entropy": entropy, "rare_class_enrichment": 2, "diversity": 1})
