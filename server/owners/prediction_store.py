"""Validating and storing the owners' logits and prototypes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import safetensors.torch
import torch
from torch import Tensor

from ucda.common.data import codec
from ucda.common.data.prototypes import Prototypes
from ucda.common.errors import MalformedError
from ucda.common.protocol import messages
from ucda.common.protocol.generated import federation_pb2 as pb
from ucda.common.store import Store
from ucda.server.run.image_set import ImageSet

_SHARDS_PER_REPLY = 3

STABILITY_REVISION = "stability"
"""The revision under which the predictions for the second view of the sample are stored."""


def format_scale_revision(scale: float) -> str:
    """Return the revision under which the predictions of a scale trial are stored."""
    return f"scale-{scale}"


@dataclass(frozen=True)
class PredictionStore:
    """One owner's predictions for one image set, from one revision of its model."""

    image_set: ImageSet
    owner: str
    revision: int | str
    group_count: int

    @property
    def _logits(self) -> Store:
        return self.image_set.directory.get_logits_store(self.revision, self.owner)

    @property
    def _prototypes(self) -> Store:
        return self.image_set.directory.get_prototypes_store(self.revision, self.owner)

    def _compute_max_bytes(self, image_id: int) -> int:
        return codec.compute_max_logits_bytes(self.group_count, self.image_set.get_grid_size(image_id))

    def _split_into_shards(self, image_ids: Sequence[int]) -> Iterator[list[int]]:
        """Yield the image ids whose prototypes are stored together."""
        return messages.split_into_shards(image_ids, self._compute_max_bytes)

    def list_requests(self, image_ids: range) -> list[list[int]]:
        """Return the image ids of each Predict request that is still needed.

        A shard's bound is ten times its usual size, and each message costs a deployment a fixed time, so a
        request joins consecutive shards.
        """
        requests: list[list[int]] = []
        follows_missing_shard = False
        for shard in self._split_into_shards(image_ids):
            is_missing = shard[0] not in self._prototypes
            if is_missing and follows_missing_shard and self._fits_one_reply(requests[-1] + shard):
                requests[-1] += shard
            elif is_missing:
                requests.append(shard)
            follows_missing_shard = is_missing
        return requests

    def _fits_one_reply(self, image_ids: Sequence[int]) -> bool:
        byte_count = sum(map(self._compute_max_bytes, image_ids))
        return (
            len(image_ids) <= messages.SHARD_IMAGES and byte_count <= _SHARDS_PER_REPLY * messages.SHARD_BYTES
        )

    def write_reply(self, image_ids: Sequence[int], reply: pb.Predictions) -> None:
        """Store the reply to the request for `image_ids`. Raises MalformedError if it is inconsistent."""
        prototypes = self._validate_reply(image_ids, reply)
        for item in reply.logits:
            if self.image_set.ignore_masks:
                decoded = self.image_set.decode_logits(item.data, self.group_count, item.image)
                prototypes[item.image] = Prototypes.from_image(*decoded)
            self._logits[item.image] = item.data
        # This last atomic write commits a shard, so a repeated reply is not counted twice.
        for shard in self._split_into_shards(image_ids):
            total = sum(
                (prototypes[image_id] for image_id in shard), Prototypes.create_empty(self.group_count)
            )
            self._prototypes[shard[0]] = safetensors.torch.save(vars(total))

    def _validate_reply(self, image_ids: Sequence[int], reply: pb.Predictions) -> dict[int, Prototypes]:
        """Return each image's prototypes, as recomputed from the reply's logits."""
        group_count = self.group_count
        if [item.image for item in reply.logits] != list(image_ids):
            raise MalformedError("logits for other images than were requested")
        if (len(reply.prototype_sums), len(reply.prototype_counts)) != (group_count**2, group_count):
            raise MalformedError("prototypes of the wrong shape")
        prototypes = {}
        for item in reply.logits:
            if len(item.data) > self._compute_max_bytes(item.image):
                raise MalformedError("logits that exceed their size limit")
            grid_size = self.image_set.get_grid_size(item.image)
            prototypes[item.image] = Prototypes.from_image(
                *codec.decode_logits(item.data, group_count, grid_size)
            )
        total = sum(prototypes.values(), Prototypes.create_empty(group_count))
        reported_sums = torch.tensor(reply.prototype_sums, dtype=torch.float64).view(group_count, group_count)
        is_close = (reported_sums - total.sums).abs() <= 1e-6 * total.sums.abs().max()
        if not is_close.all() or list(reply.prototype_counts) != total.counts.tolist():
            raise MalformedError("prototypes that do not match its logits")
        return prototypes

    def read_logits(self, image_id: int) -> tuple[Tensor, Tensor]:
        """Return the logits (G, h, w) and the abstentions (h, w)."""
        return self.image_set.decode_logits(self._logits[image_id], self.group_count, image_id)

    def read_prototypes(self) -> Prototypes:
        """Return the prototypes pooled over the whole image set (Eq. 1)."""
        prototypes = Prototypes.create_empty(self.group_count)
        for shard in self._split_into_shards(self.image_set.ids):
            prototypes += Prototypes(**safetensors.torch.load(self._prototypes[shard[0]]))
        return prototypes
