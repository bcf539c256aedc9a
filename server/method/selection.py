"""Ranks images for labelling, by TC-ADA's method or by visual-word coverage.

Shapes use N images, D embedding channels, C classes and W visual words.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize

_POOLING_GRID = (2, 4)
_NEIGHBOUR_COUNT = 20
_MIN_DENSITY_WEIGHT = 0.3
_MIN_CLASS_AREA = 5e-4
_RARE_CLASS_AREA = 0.005
_RARITY_STRENGTH = 0.5
_RARITY_BOUNDS = (0.5, 2)
_BLOCK_ROW_COUNT = 1024
_MAX_WORDS_PER_CLASS = 16
_MAX_WORD_COUNT = 320
_MAX_TOKENS_PER_CLASS = 3000
_KMEANS_STEPS = 8
_WORD_WEIGHT_POWER = 0.25
_WORD_FREQUENCY_OFFSET = 1e-3


@dataclass(frozen=True)
class CandidatePool:
    embeddings: Tensor
    """The L2-normalised image embeddings z, (N, D)."""
    area: Tensor
    """The fraction a of each image that is predicted as each class, (N, C)."""
    confidence: Tensor
    """The mean confidence q̄ over each class's predicted area, (N, C)."""
    entropy: Tensor
    """The mean prediction entropy over each image's cells, (N,)."""
    word_frequencies: Tensor
    """The fraction of each image's tokens that is nearest to each visual word, (N, W)."""


def compute_embedding(feature_maps: Sequence[Tensor]) -> Tensor:
    """Return an image's embedding (D,) from its feature maps, each (channels, h, w).

    It concatenates the L2-normalised mean features of the whole map and of each cell of a 2×4 grid.
    """
    pooled_maps = [
        torch.cat(
            [adaptive_avg_pool2d(feature_map.float(), grid).flatten(1) for grid in ((1, 1), _POOLING_GRID)], 1
        )
        for feature_map in feature_maps
    ]
    return normalize(torch.cat([normalize(pooled, dim=0).flatten() for pooled in pooled_maps]), dim=0)


def compute_class_statistics(probabilities: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the areas a (C,), confidences q̄ (C,) and mean entropy of `probabilities` (cells, C)."""
    confidence, class_ids = probabilities.max(-1)
    class_count = probabilities.shape[1]
    cell_counts = class_ids.bincount(minlength=class_count)
    entropy = torch.special.entr(probabilities).sum(-1).mean()
    area = cell_counts / max(1, len(class_ids))
    mean_confidence = class_ids.bincount(confidence, class_count) / cell_counts.clamp(min=1)
    return area, mean_confidence, entropy


def build_vocabulary(tokens: Tensor, class_ids: Tensor, class_count: int) -> Tensor:
    """Return the visual words (W, channels): spherical k-means centres of `tokens` (T, channels).

    Each predicted class is clustered separately, so that rare classes also get words.
    """
    generator = torch.Generator().manual_seed(0)
    words = []
    for class_id in class_ids.unique():
        token_indices = (class_ids == class_id).nonzero().flatten()
        permutation = torch.randperm(len(token_indices), generator=generator)
        class_tokens = normalize(tokens[token_indices[permutation[:_MAX_TOKENS_PER_CLASS]]].float())
        centres = class_tokens[: min(_MAX_WORDS_PER_CLASS, max(2, _MAX_WORD_COUNT // class_count))]
        for _ in range(_KMEANS_STEPS):
            assignments = (class_tokens @ centres.T).argmax(1)
            centres = normalize(torch.zeros_like(centres).index_add_(0, assignments, class_tokens))
        words.append(centres)
    return torch.cat(words)


def compute_word_frequencies(tokens: Tensor, words: Tensor) -> Tensor:
    """Return the fraction of `tokens` (T, channels) that is nearest to each of the `words`, (W,)."""
    return (tokens.float() @ words.T).argmax(1).bincount(minlength=len(words)) / max(1, len(tokens))


def select_by_coverage(
    word_frequencies: Tensor, budget: int, chosen_indices: Sequence[int]
) -> dict[int, float]:
    """Greedily select `budget` images, and return each one's gain by image index, in selection order.

    The objective is Σ weight × log(1 + labelled amount) over the visual words. A segmenter learns from
    patches, so it measures an image's local content and not its global appearance.
    """
    weights = normalize(word_frequencies.mean(0) ** _WORD_WEIGHT_POWER, p=1, dim=0)
    selected_scores: dict[int, float] = {}
    for _ in range(budget):
        selected_indices = [*chosen_indices, *selected_scores]
        labelled_amounts = _WORD_FREQUENCY_OFFSET + word_frequencies[selected_indices].sum(0)
        gain = (word_frequencies / labelled_amounts).log1p_() @ weights
        gain[selected_indices] = -1
        selected_scores[int(gain.argmax())] = float(gain.max())
    return selected_scores


def compute_density_weights(embeddings: Tensor) -> Tensor:
    """Return the density weights ω_den (N,), from the distances to each image's nearest neighbours."""
    neighbour_count = min(_NEIGHBOUR_COUNT, len(embeddings) - 1)
    if not neighbour_count:
        return torch.ones(1)
    # The nearest neighbour is the image itself, so it is skipped.
    similarities = [
        (rows @ embeddings.T).topk(neighbour_count + 1).values[:, 1:]
        for rows in embeddings.split(_BLOCK_ROW_COUNT)
    ]
    density = 1 / ((2 - 2 * torch.cat(similarities)).clamp(min=0).mean(1) + 1e-6)
    return (density / (density + density.quantile(0.5))).clamp(_MIN_DENSITY_WEIGHT, 1)


def compute_rarity_weights(pool: CandidatePool) -> Tensor:
    """Return the semantic weights ω_sem (N,), which favour images with confidently predicted rare classes."""
    is_present = pool.area >= _MIN_CLASS_AREA
    # A class that is present in no image would take nearly all of the weight without affecting any score.
    rarity = normalize(torch.where(is_present.any(0), 1 / pool.area.mean(0), 0), p=1, dim=0)
    coverage = (rarity * pool.confidence * pool.area.sqrt() * is_present).sum(1)
    normalised_coverage = (coverage - coverage.min()) / (coverage.max() - coverage.min()).clamp(min=1e-12)
    weights = 1 + _RARITY_STRENGTH * normalised_coverage
    return (weights / weights.mean()).clamp(*_RARITY_BOUNDS)


def select_k_centres(
    embeddings: Tensor, weights: Tensor, budget: int, chosen_indices: Sequence[int]
) -> dict[int, float]:
    """Select `budget` images by weighted greedy k-centre, and return their scores by index, in order.

    A score is the one at the time of selection. A smaller `budget` gives a prefix of the result.
    """
    distance = torch.full((len(embeddings),), torch.inf)
    if chosen_indices:
        for rows in embeddings[list(chosen_indices)].split(_BLOCK_ROW_COUNT):
            distance = distance.minimum(1 - (embeddings @ rows.T).amax(1))
    is_available = torch.ones(len(embeddings), dtype=torch.bool)
    is_available[list(chosen_indices)] = False
    selected_scores: dict[int, float] = {}
    for _ in range(budget):
        if chosen_indices or selected_scores:
            score = distance * weights
        else:  # the first centre is the image farthest from the mean
            score = 1 - embeddings @ normalize(embeddings.mean(0), dim=0)
        best_index = int(score.masked_fill(~is_available, -torch.inf).argmax())
        selected_scores[best_index] = float(score[best_index])
        is_available[best_index] = False
        distance = distance.minimum(1 - embeddings @ embeddings[best_index])
    return selected_scores


def rank_images(
    pool: CandidatePool, method: str, budget: int, chosen_indices: Sequence[int] = (), seed: int = 0
) -> dict[int, float]:
    """Return the scores, by image index, of the next `budget` images after `chosen_indices`."""
    image_count = len(pool.embeddings)
    if method == "coverage":
        return select_by_coverage(pool.word_frequencies, budget, chosen_indices)
    if method == "rdkc":
        return select_k_centres(
            pool.embeddings,
            compute_density_weights(pool.embeddings) * compute_rarity_weights(pool),
            budget,
            chosen_indices,
        )
    if method == "k-centre":
        return select_k_centres(pool.embeddings, torch.ones(image_count), budget, chosen_indices)
    generator = torch.Generator().manual_seed(seed)
    score = pool.entropy if method == "entropy" else torch.rand(image_count, generator=generator)
    excluded_indices = set(chosen_indices)
    ranking = score.argsort(descending=True, stable=True).tolist()
    available_indices = [index for index in ranking if index not in excluded_indices]
    return {index: float(score[index]) for index in available_indices[:budget]}


def compute_selection_metrics(pool: CandidatePool, chosen_indices: Sequence[int]) -> dict[str, float | None]:
    """Return the paper's metrics of a selection, from predicted classes. An undefined metric is None."""
    selected_area = pool.area[list(chosen_indices)].mean(0)
    pool_area = pool.area.mean(0)
    is_rare = (pool_area > 0) & (pool_area < _RARE_CLASS_AREA)
    selected_embeddings = pool.embeddings[list(chosen_indices)]
    pair_count = len(chosen_indices) * (len(chosen_indices) - 1)
    return {
        "class_entropy": float(torch.special.entr(selected_area).sum()),
        "rare_class_enrichment": float(selected_area[is_rare].sum() / pool_area[is_rare].sum())
        if is_rare.any()
        else None,
        "diversity": 1 - float(selected_embeddings.sum(0).square().sum() - len(chosen_indices)) / pair_count
        if pair_count
        else None,
    }
