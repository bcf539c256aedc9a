"""The owners' stored predictions in one round, and their fusion (Eq. 1-3)."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from ucda.common.data.array_ops import compute_argmax_uint8
from ucda.common.data.class_map import build_membership_matrix, list_taught_classes
from ucda.common.data.nested_tensors import map_tensors
from ucda.common.data.prototypes import Prototypes
from ucda.common.data.supervision import VOID
from ucda.common.models.device import CPU_FLOAT32, Device
from ucda.server.method.fusion import (
    FusedPrediction,
    Prediction,
    compute_consensus_prototypes,
    fuse_predictions,
)
from ucda.server.method.settings import FusionSettings
from ucda.server.owners.prediction_store import PredictionStore
from ucda.server.run.image_set import ImageSet
from ucda.server.run.state import OwnerRecord


class TeacherEnsemble:
    def __init__(
        self,
        target: ImageSet,
        records: Mapping[str, OwnerRecord],
        round_index: int,
        weights: Mapping[str, float],
        settings: FusionSettings,
        device: Device = CPU_FLOAT32,
    ) -> None:
        """`weights` has only the owners that take part in the round. `device` is for `stream_predictions`."""
        self.device = device
        self.target = target
        self.round_index = round_index
        self.settings = settings
        self.records = {name: records[name] for name in weights}
        self._weights = torch.tensor(list(weights.values()))
        class_count = len(target.classes)
        taught_class_ids = list_taught_classes([record.groups for record in self.records.values()])
        is_taught = build_membership_matrix((tuple(taught_class_ids),), class_count)
        self._memberships = {
            name: build_membership_matrix(record.groups, class_count) * is_taught
            for name, record in self.records.items()
        }

    def _get_store(self, name: str, image_set: ImageSet) -> PredictionStore:
        record = self.records[name]
        return PredictionStore(image_set, name, record.get_revision(self.round_index), len(record.groups))

    def read_predictions(self, image_id: int, image_set: ImageSet | None = None) -> list[Prediction]:
        """Return each owner's prediction for an image of `image_set`, by default the target set."""
        predictions = []
        for name, membership in self._memberships.items():
            logits, abstains = self._get_store(name, image_set or self.target).read_logits(image_id)
            predictions.append(Prediction.from_planes(logits, abstains, membership))
        return predictions

    def stream_predictions(self, image_ids: range) -> Iterator[tuple[int, list[Prediction]]]:
        """Yield each target image's id and its predictions, on the device."""
        all_predictions = self.device.map_on_host(self.read_predictions, image_ids)
        for image_id, predictions in zip(image_ids, all_predictions, strict=True):
            yield image_id, map_tensors(predictions, self.device.move_tensor)

    def compute_class_ids(self, predictions: Sequence[Prediction]) -> list[Tensor]:
        """Return each owner's own mask (cells,) uint8: its top group's typical class, or VOID."""
        masks = []
        for record, prediction in zip(self.records.values(), predictions, strict=True):
            typical_ids = torch.tensor([group[0] for group in record.groups], dtype=torch.uint8).to(
                prediction.logits.device
            )
            class_ids = typical_ids[compute_argmax_uint8(prediction.logits.T, 0).int()]
            masks.append(class_ids.masked_fill(prediction.abstains, VOID))
        return masks

    @cached_property
    def prototypes(self) -> list[Prototypes]:
        """Each owner's, pooled over the target set (Eq. 1)."""
        if self.settings.prototypes == "own":
            return [self._get_store(name, self.target).read_prototypes() for name in self.records]
        totals = [Prototypes.create_empty(len(record.groups)) for record in self.records.values()]
        for image_id in self.target.ids:
            parts = compute_consensus_prototypes(self.read_predictions(image_id), self.settings.threshold)
            totals = [total + part for total, part in zip(totals, parts, strict=True)]
        return totals

    def fuse_predictions(self, predictions: Sequence[Prediction]) -> FusedPrediction:
        """Eq. 2-3, or the rule that `fusion.rule` names."""
        device = predictions[0].logits.device
        prototypes = map_tensors(self.prototypes, lambda tensor: tensor.to(device))
        return fuse_predictions(predictions, prototypes, self.settings.rule, self._weights.to(device))

    def fuse_without_each(self, predictions: Sequence[Prediction]) -> dict[str, FusedPrediction]:
        """Return owner → the fusion of all the others. It is empty if there is only one owner."""
        fusions = {}
        for left_out_index, name in enumerate(self.records):
            if indices := [index for index in range(len(predictions)) if index != left_out_index]:
                fusions[name] = fuse_predictions(
                    [predictions[index] for index in indices],
                    [self.prototypes[index] for index in indices],
                    self.settings.rule,
                    self._weights[indices],
                )
        return fusions
