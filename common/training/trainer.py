"""The one training loop, its settings, and the checkpoint that it resumes from."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import ceil, isfinite
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from ucda.common.atomic_io import open_atomic
from ucda.common.config import Config
from ucda.common.errors import NotFiniteError, UserError
from ucda.common.models.device import Device
from ucda.common.models.segmenter import Segmenter
from ucda.common.progress import logger, track_progress
from ucda.common.training import distributed
from ucda.common.training.data_loader import StepDataset, load_batches

CropSide = Annotated[int, Field(ge=16, le=4096)]
type Objective[Item] = Callable[[Segmenter, Item], Tensor]
"""Computes a model's loss on one batch."""


class TrainingConfig(Config):
    steps: int = Field(ge=1, le=10_000_000)
    batch_size: int = Field(ge=1, le=256)
    crop: tuple[CropSide, CropSide]
    """The height and width of a training crop, in pixels of the scaled frame. A smaller frame is not cut."""
    optimiser: Literal["sgd", "adamw"]
    backbone_lr: float = Field(ge=0)
    head_lr: float = Field(ge=0)
    momentum: float = Field(0.9, ge=0, lt=1)
    """SGD's momentum, or AdamW's first beta."""
    weight_decay: float = Field(ge=0)
    jitter: float = Field(0, ge=0, le=1)
    """The maximum relative change of brightness, contrast and colour in augmentation."""
    freeze_batch_norm: bool = False

    def get_lr_factor(self, step: int) -> float:
        """Return the schedule's factor: linear warm-up over 5% of the steps, then polynomial decay."""
        return float(min(1, (step + 1) / (0.05 * self.steps)) * (1 - step / self.steps) ** 0.9)


def derive_seed(*components: int) -> int:
    return int(np.random.SeedSequence(components).generate_state(1)[0])


def read_training_checkpoint(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        try:
            return dict(torch.load(file, map_location="cpu", weights_only=True))
        except Exception as error:  # a damaged file raises many exception types
            raise UserError(f"{path}: damaged. Restore it from a backup.") from error


def _do_nothing() -> None:
    pass


@dataclass
class Trainer:
    model: Segmenter
    config: TrainingConfig
    device: Device
    step: int = 0
    mean_loss: float = 0.0
    """The mean over the steps of the last `fit` call."""
    ema_model: Segmenter | None = None
    """The objective's EMA teacher, if it has one. The checkpoint includes it."""

    def __post_init__(self) -> None:
        self.data_wait_seconds = 0.0
        self._training_seconds = 0.0
        self._batch_divisor = 1
        self._loader: tuple[object, Iterator[Any]] | None = None
        net = self.model.move_to(self.device).net
        backbone_parameters: list[Tensor] = []
        head_parameters: list[Tensor] = []
        for name, parameter in net.native.named_parameters():
            if parameter.requires_grad:
                is_backbone = name.startswith(net.backbone_prefix)
                (backbone_parameters if is_backbone else head_parameters).append(parameter)
        groups = [{"params": backbone_parameters}, {"params": head_parameters}]
        options: dict[str, Any] = {"weight_decay": self.config.weight_decay, "fused": True}
        self.optimiser = (
            torch.optim.SGD(groups, momentum=self.config.momentum, **options)
            if self.config.optimiser == "sgd"
            else torch.optim.AdamW(groups, betas=(self.config.momentum, 0.999), **options)
        )

    def fit[Item](
        self,
        dataset: StepDataset[Item],
        objective: Objective[Item],
        stop_step: int,
        on_step: Callable[[], None] = _do_nothing,
    ) -> None:
        """Train until `stop_step`. The result does not depend on where earlier calls stopped."""
        self.model.train()
        for module in self.model.modules():
            if self.config.freeze_batch_norm and isinstance(module, nn.BatchNorm2d):
                module.eval()
        rank, _ = distributed.get_rank_and_world_size()
        step_count = stop_step - self.step
        start_time = time.monotonic()
        base_lrs = (self.config.backbone_lr, self.config.head_lr)
        loss_sum = torch.zeros((), device=self.device.torch_device)
        with self.device.fork_rng():
            while self.step < stop_step:
                if (loss := self._compute_gradients(dataset, objective, rank)) is None:
                    self._halve_batch()
                    continue
                for group, base_lr in zip(self.optimiser.param_groups, base_lrs, strict=True):
                    group["lr"] = base_lr * self.config.get_lr_factor(self.step)
                self.optimiser.step()
                self.optimiser.zero_grad()
                loss_sum += loss
                self.step += 1
                on_step()
        self.mean_loss = distributed.average_over_ranks(loss_sum).item() / step_count
        self._training_seconds += time.monotonic() - start_time
        if not isfinite(self.mean_loss):
            raise NotFiniteError(f"The loss is not finite by step {stop_step}. Lower the learning rates.")
        if self.step == self.config.steps:
            self._loader = None
            if not rank:
                self._log_resource_use()

    def _compute_gradients[Item](
        self, dataset: StepDataset[Item], objective: Objective[Item], rank: int
    ) -> Tensor | None:
        """Return this step's loss, or None if the GPU ran out of memory."""
        try:
            batch = self._load_batch(dataset)
            self.device.seed_rng(derive_seed(dataset.seed, self.step) + rank)
            loss = objective(self.model, batch)
            loss.backward()
        except torch.OutOfMemoryError:
            return None
        return loss.detach()

    def _load_batch[Item](self, dataset: StepDataset[Item]) -> Item:
        """The loader runs on to the last step, so that its workers outlast a call of `fit`."""
        start_time = time.monotonic()
        if self._loader and self._loader[0] == (dataset, self.step):
            batches = self._loader[1]
        else:
            rank, world_size = distributed.get_rank_and_world_size()
            shard = dataset.select_shard(rank, world_size * self._batch_divisor)
            batches = load_batches(shard, range(self.step, self.config.steps), self.device)
        self._loader = None  # an iterator that has raised cannot be continued
        batch: Item = next(batches)
        self._loader = ((dataset, self.step + 1), batches)
        self.data_wait_seconds += time.monotonic() - start_time
        return batch

    def _halve_batch(self) -> None:
        """Continue on a part of each batch. Under torchrun, one rank cannot change its batch alone."""
        self.optimiser.zero_grad()
        batch_size = ceil(self.config.batch_size / self._batch_divisor)
        if batch_size == 1 or distributed.get_rank_and_world_size()[1] > 1:
            height, width = self.config.crop
            raise UserError(
                f"The GPU has too little free memory for a batch_size of {batch_size} with "
                f"crop = [{height}, {width}]. Lower those settings, with a new output directory (--out)."
            )
        self._batch_divisor *= 2
        logger.warning(
            f"The GPU ran out of memory. Lowering batch_size from {batch_size} to {ceil(batch_size / 2)}."
        )

    def _log_resource_use(self) -> None:
        logger.info(
            f"Training took {self._training_seconds:.1f} s, with {self.data_wait_seconds:.1f} s waiting "
            f"for data. {self.device.describe_peak_memory()}".strip()
        )

    def fit_with_checkpoints[Item](
        self,
        title: str,
        dataset: StepDataset[Item],
        objective: Objective[Item],
        checkpoint_path: Path,
        save_interval: int,
        on_save: Callable[[], None] = _do_nothing,
    ) -> None:
        """Resume from `checkpoint_path` and train to the last step on all ranks, saving at each interval."""
        self.load_checkpoint(checkpoint_path)
        if self.step == self.config.steps:
            return

        def save_progress() -> None:
            self.save_checkpoint(checkpoint_path)
            on_save()

        job = TrainingJob(self, dataset, objective, save_interval)
        distributed.broadcast_job(job)
        with track_progress(title, self.config.steps) as advance:
            advance(self.step)
            job.run(advance, save_progress)

    @property
    def _models_by_checkpoint_key(self) -> dict[str, Segmenter]:
        return {"model": self.model} | ({"average": self.ema_model} if self.ema_model else {})

    def save_checkpoint(self, path: Path) -> None:
        """Frozen weights are omitted, because a resumed run builds the same ones."""
        frozen_names = {name for name, weight in self.model.named_parameters() if not weight.requires_grad}
        checkpoint: dict[str, Any] = {
            key: {name: tensor for name, tensor in model.state_dict().items() if name not in frozen_names}
            for key, model in self._models_by_checkpoint_key.items()
        }
        checkpoint |= {
            "optimiser": self.optimiser.state_dict(),
            "step": self.step,
            "mean_loss": self.mean_loss,
        }
        with open_atomic(path) as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: Path) -> None:
        """Restore the state at `path`. A missing or damaged file leaves the trainer at step 0."""
        if not path.exists():
            return
        try:
            checkpoint = read_training_checkpoint(path)
        except UserError:
            logger.warning(f"{path} is damaged. Training again from step 0.")
            return
        for key, model in self._models_by_checkpoint_key.items():
            model.load_state_dict(model.state_dict() | checkpoint[key])
        self.optimiser.load_state_dict(checkpoint["optimiser"])
        self.step = checkpoint["step"]
        self.mean_loss = checkpoint["mean_loss"]

    def load_optimiser_state(self, path: Path) -> bool:
        """Load an earlier checkpoint's moments if its optimiser and parameters match. Return whether so."""
        if not path.exists():
            return False
        stored = read_training_checkpoint(path)["optimiser"]
        groups = self.optimiser.state_dict()["param_groups"]
        is_compatible = all(
            stored_group["params"] == group["params"] and ("betas" in stored_group) == ("betas" in group)
            for stored_group, group in zip(stored["param_groups"], groups, strict=True)
        )
        if is_compatible:
            self.optimiser.load_state_dict({"state": stored["state"], "param_groups": groups})
        return is_compatible


@dataclass(frozen=True)
class TrainingJob[Item]:
    """Everything that a rank needs for one training. It is pickled, so it holds no closure."""

    trainer: Trainer
    dataset: StepDataset[Item]
    objective: Objective[Item]
    interval_steps: int

    def run(
        self, on_step: Callable[[], None] = _do_nothing, on_interval: Callable[[], None] = _do_nothing
    ) -> None:
        trainer = self.trainer
        with distributed.wrap_with_ddp(trainer.model, self.objective) as objective:
            while trainer.step < trainer.config.steps:
                stop_step = min(trainer.config.steps, trainer.step + self.interval_steps)
                trainer.fit(self.dataset, objective, stop_step, on_step)
                on_interval()
