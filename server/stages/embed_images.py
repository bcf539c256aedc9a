"""One pass over a finished run's images, which computes everything that image selection needs."""

from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor
from torch.nn.functional import interpolate, normalize

from ucda.common.models.segmenter import Segmenter
from ucda.common.models.student import get_student_net
from ucda.common.progress import track_progress
from ucda.server.method.selection import (
    CandidatePool,
    build_vocabulary,
    compute_class_statistics,
    compute_embedding,
    compute_word_frequencies,
)
from ucda.server.run.image_set import ImageSet
from ucda.server.stages.feature_reader import FeatureReader

# With more images than this, the embeddings are randomly projected to save memory.
_MAX_UNPROJECTED_IMAGES = 2_000
_PROJECTED_CHANNELS = 1024
_VOCABULARY_IMAGE_COUNT = 200
_MAX_TOKENS_PER_IMAGE = 2048


@dataclass(frozen=True)
class _ImageDescriptor:
    embedding: Tensor
    class_statistics: tuple[Tensor, ...]
    tokens: Tensor
    token_class_ids: Tensor


class _ImageEncoder:
    def __init__(
        self, target: ImageSet, teacher: Segmenter, embedder: Segmenter, features: FeatureReader | None
    ) -> None:
        self._features = features
        self._target = target
        self._teacher = teacher
        self._embedder = embedder
        self._projection: Tensor | None = None

    def describe_image(self, image_id: int) -> _ImageDescriptor:
        pixels = self._target.read_pixels(image_id)[None]
        if self._features:
            layers = features = list(
                map(self._embedder.device.move_tensor, self._features.read_batch(image_id))
            )
        else:
            layers = self._embedder.compute_features(pixels, True)
            features = get_student_net(self._embedder).backbone.select_head_inputs(layers)
        if self._embedder is not self._teacher:
            features = []
        logits = self._teacher.compute_grid_logits(pixels, features=features)
        token_class_ids = interpolate(logits, layers[-1].shape[-2:], mode="area").argmax(1).flatten()
        is_valid_cell = ~self._target.compute_ignored_cells(image_id).to(logits.device)

        def find_valid_tokens(layer: Tensor) -> Tensor:
            return interpolate(is_valid_cell[None, None].float(), layer.shape[-2:])[0].bool()

        token_indices = find_valid_tokens(layers[-1]).flatten().nonzero().flatten()
        token_indices = token_indices[:: max(1, ceil(len(token_indices) / _MAX_TOKENS_PER_IMAGE))]
        embedding = compute_embedding([layer[0] * find_valid_tokens(layer) for layer in layers]).cpu()
        return _ImageDescriptor(
            self._project_embedding(embedding),
            compute_class_statistics(logits[0][:, is_valid_cell].T.softmax(-1).cpu()),
            layers[-1][0].flatten(1).T[token_indices].to("cpu", torch.bfloat16),
            token_class_ids[token_indices].cpu(),
        )

    def _project_embedding(self, embedding: Tensor) -> Tensor:
        if len(self._target.ids) <= _MAX_UNPROJECTED_IMAGES:
            return embedding
        if self._projection is None:
            generator = torch.Generator().manual_seed(0)
            self._projection = torch.randn(len(embedding), _PROJECTED_CHANNELS, generator=generator)
        return normalize(embedding @ self._projection, dim=0)


@torch.no_grad()
def embed_images(
    target: ImageSet, teacher: Segmenter, embedder: Segmenter, features: FeatureReader | None
) -> CandidatePool:
    """`teacher` predicts the classes, and the backbone of `embedder` gives the features. They may be one.

    With `features`, the embeddings have only the cached layers.
    """
    encoder = _ImageEncoder(target, teacher, embedder, features)
    rows = []
    with track_progress("Embedding", len(target.ids)) as advance:

        def describe_image(image_id: int) -> _ImageDescriptor:
            advance()
            return encoder.describe_image(image_id)

        sample_ids = target.ids[:: ceil(len(target.ids) / _VOCABULARY_IMAGE_COUNT)]
        sample = {image_id: describe_image(image_id) for image_id in sample_ids}
        visual_words = build_vocabulary(
            torch.cat([descriptor.tokens for descriptor in sample.values()]),
            torch.cat([descriptor.token_class_ids for descriptor in sample.values()]),
            len(target.classes),
        )
        for image_id in target.ids:
            descriptor = sample.pop(image_id, None) or describe_image(image_id)
            word_frequencies = compute_word_frequencies(descriptor.tokens, visual_words)
            rows.append((descriptor.embedding, *descriptor.class_statistics, word_frequencies))
    return CandidatePool(*(torch.stack(column) for column in zip(*rows, strict=True)))
