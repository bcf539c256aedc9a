"""TC-ADA's objective, L_s + w_t·L_t + λ_st·L_st + λ_tt·L_tt, with an EMA teacher."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, dropout2d
from torch.utils.data import Dataset

from ucda.common.data.grid import STRIDE, TOKEN_PIXELS, Size
from ucda.common.data.supervision import VOID
from ucda.common.models.device import Device
from ucda.common.models.segmenter import Segmenter
from ucda.common.training.crop_dataset import Batch, CropDataset
from ucda.common.training.distributed import compute_loss_denominator
from ucda.server.method import classmix
from ucda.server.method.classmix import Crops
from ucda.server.method.settings import LabelSettings

_OFFLINE_LABEL_WEIGHT = 0.95


@dataclass(frozen=True)
class TcAdaBatch:
    """One step's crops. A branch that the step does not use is None."""

    step: int
    labelled: Batch | None = None
    unlabelled: Batch | None = None
    source: Batch | None = None


@dataclass(frozen=True)
class TcAdaDataset(Dataset[TcAdaBatch]):
    seed: int
    labelled: CropDataset | None
    unlabelled: CropDataset | None
    source: CropDataset | None
    opening: CropDataset | None
    """Larger batches of labelled crops. The first `opening_steps` steps train only on these."""
    opening_steps: int

    def __getitem__(self, step: int) -> TcAdaBatch:
        if self.opening and step < self.opening_steps:
            return TcAdaBatch(step, self.opening[step])
        datasets = (self.labelled, self.unlabelled, self.source)
        return TcAdaBatch(step, *(dataset[step] if dataset else None for dataset in datasets))

    def move_batch(self, batch: TcAdaBatch, device: Device) -> TcAdaBatch:
        """The opening crops have the same features as the labelled ones."""
        datasets = (self.labelled, self.unlabelled, self.source)
        parts = zip(datasets, (batch.labelled, batch.unlabelled, batch.source), strict=True)
        return TcAdaBatch(
            batch.step,
            *(dataset.move_batch(part, device) if dataset and part else None for dataset, part in parts),
        )

    def select_shard(self, rank: int, world_size: int) -> "TcAdaDataset":
        shards: dict[str, Any] = {
            name: dataset.select_shard(rank, world_size)
            for name, dataset in vars(self).items()
            if isinstance(dataset, CropDataset)
        }
        return replace(self, **shards)


def create_ema_copy(model: Segmenter) -> Segmenter:
    """The copy shares the model's frozen parameters."""
    shared = {id(parameter): parameter for parameter in model.parameters() if not parameter.requires_grad}
    return deepcopy(model, shared).eval()


def compute_weighted_loss(logits: Tensor, crops: Crops) -> Tensor:
    """Return the weighted cross-entropy of logits (B, C, h, w), averaged over the cells that are not void."""
    cell_losses = cross_entropy(logits, crops.label, ignore_index=VOID, reduction="none")
    return (cell_losses * crops.weight).sum() / compute_loss_denominator((crops.label != VOID).sum())


@dataclass(frozen=True)
class TcAdaObjective:
    settings: LabelSettings
    step_count: int
    teacher: Segmenter
    class_weights: Tensor
    """(VOID + 1,). They apply only to ground truth, since the teacher already favours rare classes."""
    labelled_weight: float
    """w_t, the weight of the labelled branch."""
    has_source_labels: bool
    """False if the source branch's crops are target images with the federation's pseudo-labels."""
    likelihood: Tensor | None = None
    """P(the federation's pseudo-label | the true class), (C, C). None ignores those pseudo-labels."""
    likelihood_weight: float = 0
    """The weight of that log-likelihood, which is added to the teacher's logits."""
    retention: Tensor | None = None
    """For each class, the weight that its stored pseudo-labels keep against the teacher's, (VOID + 1,)."""
    has_offline_labels: bool = False
    """Whether the unlabelled crops carry a larger model's pseudo-labels."""

    def __call__(self, model: Segmenter, batch: TcAdaBatch) -> Tensor:
        self._update_ema_teacher(model, batch.step)
        parts = [part for part in (batch.labelled, batch.unlabelled, batch.source) if part]
        crop_size = (
            min(part.images.shape[-2] for part in parts),
            min(part.images.shape[-1] for part in parts),
        )
        labelled = self._build_labelled_crops(batch.labelled, crop_size) if batch.labelled else None
        branches = [(self.labelled_weight, labelled)] if labelled else []
        if batch.unlabelled:
            branches += self._build_other_branches(batch, labelled, crop_size)
        branches = [(weight, crops) for weight, crops in branches if weight]

        all_crops = Crops.concatenate([crops for _, crops in branches])
        features = [dropout2d(level, self.settings.dropout) for level in all_crops.features]
        all_logits = model.compute_grid_logits(all_crops.images, parts[0].frame_size, features=features)
        branch_logits = all_logits.split([len(crops) for _, crops in branches])
        losses = [
            weight * compute_weighted_loss(logits, crops)
            for logits, (weight, crops) in zip(branch_logits, branches, strict=True)
        ]
        # A weighted mean, so that the gradients of the opening steps and the later ones have one scale.
        return torch.stack(losses).sum() / sum(weight for weight, _ in branches)

    def _build_other_branches(
        self, batch: TcAdaBatch, labelled: Crops | None, crop_size: Size
    ) -> list[tuple[float, Crops]]:
        """Return the weight and the crops of the source branch and of the mixed branches."""
        assert batch.unlabelled and batch.source
        settings = self.settings
        unlabelled = self._build_pseudo_labelled_crops(batch.unlabelled, crop_size)
        if self.has_source_labels:
            source = self._build_labelled_crops(batch.source, crop_size)
        else:
            source = self._build_pseudo_labelled_crops(batch.source, crop_size)
        if not settings.class_mix:
            return [(1, source), (2, unlabelled)]
        if not labelled:
            return [(1, source), (2, classmix.mix_classes(source, unlabelled))]
        progress = batch.step / self.step_count
        source_to_target, target_to_target = classmix.compute_mix_weights(progress, *settings.shift)
        # With an odd batch size, the extra context crop alternates between labelled and unlabelled.
        labelled_count = (len(source) + batch.step % 2) // 2
        contexts = Crops.concatenate([labelled[:labelled_count], unlabelled[labelled_count:]])
        return [
            (1, source),
            (source_to_target, classmix.mix_classes(source, contexts)),
            (target_to_target if settings.target_mix else 0, classmix.mix_classes(labelled, unlabelled)),
        ]

    @torch.no_grad()
    def _update_ema_teacher(self, model: Segmenter, step: int) -> None:
        momentum = classmix.compute_ema_momentum(step, self.settings.ema)
        for ema_parameter, parameter in zip(self.teacher.parameters(), model.parameters(), strict=True):
            if ema_parameter is not parameter:
                ema_parameter.lerp_(parameter, 1 - momentum)
        for ema_buffer, buffer in zip(self.teacher.buffers(), model.buffers(), strict=True):
            ema_buffer.copy_(buffer)

    def _build_crops(self, batch: Batch, crop_size: Size) -> Crops:
        """Cut `batch` to `crop_size` and move it to the teacher's device. Every cell has weight 1."""

        def cut_planes(planes: Tensor, stride: int) -> Tensor:
            cut = planes[..., : crop_size[0] // stride, : crop_size[1] // stride]
            return self.teacher.device.move_tensor(cut)

        label = cut_planes(batch.target.label, STRIDE).long()
        features = [cut_planes(level, TOKEN_PIXELS) for level in batch.features]
        return Crops(
            cut_planes(batch.images, 1), features, label, torch.ones_like(label, dtype=torch.float32)
        )

    def _build_labelled_crops(self, batch: Batch, crop_size: Size) -> Crops:
        crops = self._build_crops(batch, crop_size)
        return replace(crops, weight=self.class_weights[crops.label])

    @torch.no_grad()
    def _build_pseudo_labelled_crops(self, batch: Batch, crop_size: Size) -> Crops:
        crops = self._build_crops(batch, crop_size)
        row_count, column_count = crops.label.shape[1:]
        stored_probabilities = batch.target.compute_probabilities().view(*batch.target.label.shape, -1)
        stored_probabilities = self.teacher.device.move_tensor(
            stored_probabilities[:, :row_count, :column_count]
        )
        self.teacher.eval()
        logits = self.teacher.compute_grid_logits(crops.images, batch.frame_size, features=crops.features)
        logits = logits.movedim(1, -1)
        if self.likelihood is not None:
            log_likelihood = (stored_probabilities @ self.likelihood.T).clamp(min=1e-9).log()
            logits = logits + self.likelihood_weight * log_likelihood
        probabilities = logits.softmax(-1)
        confidence, label = probabilities.max(-1)
        if self.retention is not None:
            label = probabilities.lerp(stored_probabilities, self.retention[crops.label][..., None]).argmax(
                -1
            )
        weight = classmix.compute_confident_fraction(confidence, self.settings.threshold)
        if self.has_offline_labels:
            is_accepted = stored_probabilities.amax(-1) >= self.settings.offline_threshold
            label = crops.label.where(is_accepted, label)
            weight = weight.masked_fill(is_accepted, _OFFLINE_LABEL_WEIGHT)
        return replace(crops, label=label.masked_fill(crops.label == VOID, VOID), weight=weight)
