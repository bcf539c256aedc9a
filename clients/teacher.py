"""Prediction with a source model, and the Teacher that caches the model to serve an owner's requests."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf
from pathlib import Path
from statistics import median_low
from typing import Any

import torch
from google.protobuf.message import Message
from torch import Tensor

from ucda.clients.policy import Quota
from ucda.clients.scorecard import track_changed_classes
from ucda.clients.source_file import Source
from ucda.clients.state import OwnerRunState
from ucda.common.data import codec
from ucda.common.data.array_ops import compute_argmax_uint8
from ucda.common.data.class_map import ClassMap
from ucda.common.data.classes import ClassSet
from ucda.common.data.images import decode_image, read_stored_size
from ucda.common.data.prototypes import Prototypes
from ucda.common.errors import MalformedError, NotFiniteError, UserError
from ucda.common.models.checkpoints import load_weights, save_weights
from ucda.common.models.device import Device, run_in_fitting_batches, select_device
from ucda.common.models.model_digest import is_same_model
from ucda.common.models.segmenter import MAX_VIEWS, Segmenter, View
from ucda.common.protocol import messages
from ucda.common.protocol.generated import federation_pb2 as pb
from ucda.common.training.crop_dataset import CropDataset
from ucda.common.training.objective import CollaborativeObjective, LossWeights
from ucda.common.training.trainer import Trainer, TrainingConfig

_NORMALISED_LOGIT_STD = 3
# Peak disk use, in model sizes, while files are replaced: two checkpoints with AdamW's state,
# two revisions and two refined models.
_MAX_MODEL_COPIES_ON_DISK = 10


def predict_grid_logits(
    model: Segmenter,
    class_map: ClassMap,
    images: Iterable[Tensor],
    views: Sequence[View],
    normalise: bool = False,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the merged logits (G, h, w) and the abstention mask (h, w) of each image (3, H, W)."""
    model.eval()

    @torch.no_grad()
    def predict_batch(batch: Sequence[Tensor]) -> Iterable[tuple[Tensor, Tensor]]:
        pixels = model.device.move_tensor(torch.stack(list(batch)))
        logits = torch.stack([model.compute_grid_logits(pixels, view=view) for view in views]).mean(0)
        if not logits.isfinite().all():
            raise NotFiniteError("the model's logits contain NaN or infinity.")
        if normalise:
            mapped_channels = [channel for group in class_map.channels for channel in group]
            logits = _normalise_logits(logits, mapped_channels)
        merged_logits = class_map.merge_logits(logits)
        return zip(merged_logits.cpu(), class_map.find_abstentions(logits, merged_logits).cpu(), strict=True)

    for batch in model.device.batch_by_size(images, lambda image: image.shape[1:]):
        yield from run_in_fitting_batches(predict_batch, batch)


def _normalise_logits(logits: Tensor, mapped_channels: list[int]) -> Tensor:
    """Remove the model-specific offset and scale from `logits` (B, N, h, w): neither indicates accuracy."""
    centred_logits = logits.double() - logits[:, mapped_channels].double().mean(1, keepdim=True)
    std = centred_logits[:, mapped_channels].square().mean((1, 2, 3), keepdim=True).sqrt()
    return (centred_logits * _NORMALISED_LOGIT_STD / std.clamp(min=1e-30)).float()


@dataclass(frozen=True)
class RequestContext:
    """The source, run state, quota and target classes that apply to one request."""

    source: Source
    run: OwnerRunState
    quota: Quota
    target_classes: ClassSet


@dataclass
class _CachedModel:
    """The model in memory: a revision of a run or, if `trainer` is set, that revision under training."""

    key: tuple[Path, int]
    """The run directory and the revision."""
    model: Segmenter
    source_digest: str
    """The digest of the source model, computed before a revision's weights are loaded."""
    trainer: Trainer | None = None
    dataset: CropDataset | None = None
    """The trainer's crops. Its decoded frames and its loader workers last from one request to the next."""

    @property
    def refinement_disk_bytes(self) -> int:
        return _MAX_MODEL_COPIES_ON_DISK * sum(tensor.nbytes for tensor in self.model.state_dict().values())


class Teacher:
    """Executes Describe, Predict and Refine requests, and caches one model between them."""

    def __init__(self, device_name: str) -> None:
        self._device_name = device_name
        self._cached_model: _CachedModel | None = None

    @cached_property
    def _device(self) -> Device:
        """Selected on first use, so that an unusable GPU does not stop a Close request."""
        return select_device(self._device_name)

    @property
    def has_loaded_model(self) -> bool:
        return self._cached_model is not None

    def unload_model(self) -> None:
        self._cached_model = None

    def describe_model(self, context: RequestContext) -> pb.Description:
        """Return the owner's name, class groups and limits, and whether it refines its model."""
        cached_model = self._load_revision(context, 0)
        source_file = context.source.config
        class_map = context.source.match_classes(cached_model.model, context.target_classes)
        groups = [pb.ClassGroup(classes=group) for group in class_map.groups]
        reserved_disk_bytes = cached_model.refinement_disk_bytes if source_file.refines else 0
        limits = context.quota.compute_limits(reserved_disk_bytes)
        return pb.Description(
            name=source_file.name,
            groups=groups,
            refines=source_file.refines,
            limits=limits,
            licence=source_file.licence,
        )

    def predict_images(self, request: pb.Predict, context: RequestContext) -> pb.Predictions:
        """Return the quantised logits of the requested images, and the prototypes summed over them."""
        messages.check_shard_ids(request.images)
        if not (0 < len(request.views) <= MAX_VIEWS and 0 < request.logit_step <= 1):
            raise MalformedError(
                f"Predict has {len(request.views)} views and logit_step={request.logit_step:g}, "
                f"expected 1 to {MAX_VIEWS} views and 0 < logit_step <= 1"
            )
        views = [View(**_get_message_fields(view)) for view in request.views]
        store = context.run.get_image_store(request.set)
        longest_side = max(max(read_stored_size(store.get_path(image_id))) for image_id in request.images)
        context.quota.admit_predictions(request, longest_side)
        cached_model = self._load_revision(context, request.revision)
        _commit_usage(context, cached_model)
        class_map = context.source.match_classes(cached_model.model, context.target_classes)

        def encode_prediction(
            keyed_prediction: tuple[int, tuple[Tensor, Tensor]],
        ) -> tuple[pb.Item, Prototypes]:
            image_id, (logits, abstention_mask) = keyed_prediction
            encoded_logits = codec.encode_logits(logits, abstention_mask, request.logit_step)
            # Sums of the unquantised logits would leak the precision that quantisation removes.
            grid_size = (abstention_mask.shape[0], abstention_mask.shape[1])
            prototypes = Prototypes.from_image(*codec.decode_logits(encoded_logits, len(logits), grid_size))
            return pb.Item(image=image_id, data=encoded_logits), prototypes

        def predict_logits() -> Iterator[tuple[int, tuple[Tensor, Tensor]]]:
            images = self._device.map_on_host(lambda image_id: decode_image(store[image_id]), request.images)
            model = cached_model.model.move_to(self._device)
            predictions = predict_grid_logits(model, class_map, images, views, request.normalise)
            for image_id, prediction in zip(request.images, predictions, strict=True):
                if request.set == pb.TARGET:
                    class_ids = compute_argmax_uint8(prediction[0], 0).numpy()
                    track_changed_classes(context.run, image_id, request.revision, class_ids)
                yield image_id, prediction

        logit_items, image_prototypes = zip(
            *self._device.map_on_host(encode_prediction, predict_logits()), strict=True
        )
        prototypes = sum(image_prototypes, Prototypes.create_empty(len(class_map.groups)))
        return pb.Predictions(
            logits=logit_items,
            prototype_sums=prototypes.sums.flatten().tolist(),
            prototype_counts=prototypes.counts.tolist(),
        )

    def refine_model(self, request: pb.Refine, context: RequestContext) -> tuple[pb.Progress, int]:
        """Train to `request.to_step`, and return the progress and the steps executed (0 if already done)."""
        training_config = TrainingConfig(**_get_message_fields(request.training))
        loss_weights = LossWeights(**_get_message_fields(request.loss))
        if not (request.round >= 1 and request.from_step < request.to_step <= training_config.steps):
            raise MalformedError(
                f"Refine has round={request.round}, from_step={request.from_step} and "
                f"to_step={request.to_step}, expected round >= 1 and "
                f"from_step < to_step <= {training_config.steps}"
            )
        run = context.run
        class_count = len(context.target_classes)
        scale = View(scale=request.scale).scale
        class_weights = request.class_weights
        if len(class_weights) not in (0, class_count) or not all(
            0 <= weight < inf for weight in class_weights
        ):
            raise MalformedError(
                f"Refine has invalid class_weights ({len(class_weights)} values), "
                f"expected 0 or {class_count} finite, non-negative values"
            )
        supervision_store = run.get_supervision_store(request.round)
        if not supervision_store.directory.exists():
            raise FileNotFoundError(f"{run.directory}: the supervision of round {request.round} is missing")
        run.enter_round(request.round)
        cached_model, trainer = self._load_trainer(context, request.round, training_config)
        start_step = trainer.step
        if start_step < request.from_step:
            raise FileNotFoundError(
                f"{run.directory}: round {request.round} is at step {start_step}, "
                f"expected at least from_step={request.from_step}"
            )
        if start_step < request.to_step:
            model = cached_model.model
            dataset = cached_model.dataset
            dataset_key = (request.seed, scale, class_count, supervision_store.list_ids())
            if not dataset or (dataset.seed, dataset.scale, dataset.class_count, dataset.ids) != dataset_key:
                image_store = run.get_image_store(pb.TARGET)
                dataset = CropDataset(
                    image_store, supervision_store, class_count, training_config, request.seed, scale
                )
                cached_model.dataset = dataset
            longest_side = max(map(max, dataset.frame_sizes.values()))
            context.quota.admit_steps(request, longest_side, cached_model.refinement_disk_bytes)
            _commit_usage(context, cached_model)
            class_map = context.source.match_classes(model, context.target_classes)
            objective = CollaborativeObjective.create(class_map, class_count, loss_weights, class_weights)
            self._cached_model = None  # a failure below must not leave a partially trained model cached
            trainer.fit(dataset, objective, request.to_step)
            # The checkpoint commits the steps, so it is written last.
            if trainer.step == training_config.steps:
                save_weights(model.net.native, run.get_revision_path(request.round))
                frame_size = median_low(dataset.frame_sizes.values())
                height = (
                    None if scale == 1 else round(frame_size[0] * scale * model.compute_scale(frame_size))
                )
                context.source.save_model_copy(model, run.refined_directory, height)
            trainer.save_checkpoint(run.get_checkpoint_path(request.round))
            self._cached_model = cached_model
        return pb.Progress(step=trainer.step, mean_loss=trainer.mean_loss), trainer.step - start_step

    def _load_revision(self, context: RequestContext, revision: int) -> _CachedModel:
        """Return the model after round `revision` (0 is the source model), loading it on a cache miss."""
        run = context.run
        key = (run.directory, revision)
        if self._cached_model is None or self._cached_model.key != key or self._cached_model.trainer:
            if revision and not run.get_revision_path(revision).exists():
                raise FileNotFoundError(f"{run.directory}: the weights of round {revision} are missing")
            self._cached_model = None  # free the previous model before loading the next
            model = context.source.load_model()
            source_digest = context.source.compute_digest(model)
            if revision:
                load_weights(model.net.native, run.get_revision_path(revision))
            self._cached_model = _CachedModel(key, model, source_digest)
        return self._cached_model

    def _load_trainer(
        self, context: RequestContext, round_number: int, training_config: TrainingConfig
    ) -> tuple[_CachedModel, Trainer]:
        """Return the model and trainer of a round, resuming from the round's checkpoint on a cache miss."""
        cached_model = self._cached_model
        key = (context.run.directory, round_number - 1)
        if (
            cached_model
            and cached_model.key == key
            and cached_model.trainer
            and cached_model.trainer.config == training_config
        ):
            return cached_model, cached_model.trainer
        del cached_model  # this reference would keep the previous model in memory while the next loads
        cached_model = self._load_revision(context, round_number - 1)
        self._cached_model = None
        cached_model.trainer = Trainer(cached_model.model, training_config, self._device)
        cached_model.trainer.load_checkpoint(context.run.get_checkpoint_path(round_number))
        self._cached_model = cached_model
        return cached_model, cached_model.trainer


def _commit_usage(context: RequestContext, cached_model: _CachedModel) -> None:
    """Save the usage before the request executes. Raise UserError if the source model changed mid-run."""
    usage = context.run.usage
    if usage.model_digest and not is_same_model(usage.model_digest, cached_model.source_digest):
        raise UserError(f"{context.source.path}: the model has changed since run {context.run.id} began.")
    usage.model_digest = cached_model.source_digest
    context.run.state.save_usage()


def _get_message_fields(message: Message) -> dict[str, Any]:
    return {name: getattr(message, name) for name in message.DESCRIPTOR.fields_by_name}
