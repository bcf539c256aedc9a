"""Training on a few ground-truth masks, the federation's pseudo-labels and any labelled source data."""

import shutil
from collections.abc import Sequence

import torch
from torch import Tensor

from ucda.common.data.codec import encode_supervision
from ucda.common.data.grid import STRIDE
from ucda.common.data.images import convert_to_image, encode_image
from ucda.common.data.masks import decode_mask
from ucda.common.data.supervision import VOID, Supervision
from ucda.common.models.segmenter import Segmenter
from ucda.common.store import Store
from ucda.common.training.crop_dataset import CropDataset
from ucda.common.training.objective import compute_class_weights
from ucda.common.training.trainer import Trainer, TrainingConfig, derive_seed
from ucda.server.method import classmix
from ucda.server.run.directory import InputsDirectory
from ucda.server.run.image_set import ImageSet
from ucda.server.run.results import TrainingResult
from ucda.server.stages.tc_ada_objective import TcAdaDataset, TcAdaObjective, create_ema_copy
from ucda.server.stages.training_context import TrainingContext

_LIKELIHOOD_PRIOR_CELLS = 120
_MIN_CLASS_FRACTION = 5e-4
_MAX_MIRRORED_IMAGES = 100
# Up to this fraction, void pixels are objects of no class, on which the pseudo-labels are wrong.
_MAX_VOID_FRACTION = 0.25
_OPENING_BATCH_FACTOR = 3
_LABELLED_SEED, _UNLABELLED_SEED, _SOURCE_SEED = range(3)


def train_semi_supervised(
    context: TrainingContext,
    model: Segmenter,
    config: TrainingConfig,
    image_ids: range,
    pseudo_label_frequencies: Sequence[float],
    is_distillation: bool = False,
) -> TrainingResult:
    """Train `model` in place with TC-ADA's objective.

    Fine-tuning uses the federation's pseudo-labels. Distillation, for a new model, uses the offline ones.
    """
    settings = context.settings.labels
    directory = context.directory
    inputs = directory.inputs
    device = context.device
    labelled_count = len(inputs.masks.list_ids())
    source_count = len(inputs.source_images.list_ids())
    dataset = _create_dataset(context, model, config, image_ids, is_distillation)

    confusion = count_pseudo_label_confusion(context.target, inputs)
    class_frequencies = estimate_class_frequencies(pseudo_label_frequencies, confusion)
    class_weights = compute_class_weights(class_frequencies, settings.balance)
    class_weights += [1.0] * (VOID + 1 - len(class_weights))
    labelled_weight = 1.0
    if source_count and settings.attenuate:
        labelled_weight = classmix.compute_labelled_weight(
            labelled_count, source_count, settings.saturation, settings.coverage
        )
    likelihood = retention = None
    if not (source_count or is_distillation):
        likelihood = classmix.estimate_likelihood(confusion, _LIKELIHOOD_PRIOR_CELLS).to(device.torch_device)
    if settings.retain and settings.federation and not is_distillation:
        mask_counts = _count_masks_by_class(inputs)
        retention = (settings.federation / (settings.federation + mask_counts)).to(device.torch_device)

    trainer = Trainer(model, config, device)
    trainer.ema_model = create_ema_copy(model)
    objective = TcAdaObjective(
        settings,
        config.steps,
        trainer.ema_model,
        torch.tensor(class_weights, device=device.torch_device),
        labelled_weight,
        has_source_labels=bool(source_count),
        likelihood=likelihood,
        likelihood_weight=settings.federation / (settings.federation + labelled_count or 1),
        retention=retention,
        has_offline_labels=is_distillation,
    )
    kept_optimiser = not is_distillation and trainer.load_optimiser_state(inputs.parent_checkpoint_file)
    if is_distillation:
        context.train_model("Distilling", trainer, dataset, objective, directory.distillation_checkpoint_file)
    else:
        title = "Learning from labels"
        context.train_model(title, trainer, dataset, objective, directory.finetuning_checkpoint_file)
    shutil.rmtree(directory.labelled_views, ignore_errors=True)
    return TrainingResult(last_loss=round(trainer.mean_loss, 4), kept_optimiser=kept_optimiser)


def _create_dataset(
    context: TrainingContext,
    model: Segmenter,
    config: TrainingConfig,
    image_ids: range,
    is_distillation: bool,
) -> TcAdaDataset:
    inputs = context.directory.inputs
    labelled_ids = inputs.masks.list_ids()
    unlabelled_ids = sorted(set(image_ids) - set(labelled_ids))
    has_source = bool(inputs.source_images.list_ids())
    seed = derive_seed(context.settings.seed, 1, len(labelled_ids))

    def create_crops(
        images: Store, supervision: Store, seed_index: int, ids: Sequence[int] = (), batch_factor: int = 1
    ) -> CropDataset:
        sized_config = config.model_copy(update={"batch_size": batch_factor * config.batch_size})
        return context.create_dataset(
            model, images, supervision, sized_config, derive_seed(seed, seed_index), ids
        )

    labelled = opening = unlabelled = source = None
    opening_steps = 0
    if labelled_ids:
        view_images, view_labels = _write_labelled_views(context)
        labelled = create_crops(view_images, view_labels, _LABELLED_SEED)
        opening = create_crops(view_images, view_labels, _LABELLED_SEED, batch_factor=_OPENING_BATCH_FACTOR)
        if not (is_distillation or has_source):
            opening_steps = round(context.settings.labels.opening * config.steps)
    if opening_steps < config.steps:
        images = context.target.images
        pseudo_labels = context.directory.offline_pseudo_labels if is_distillation else inputs.supervision
        unlabelled = create_crops(images, pseudo_labels, _UNLABELLED_SEED, unlabelled_ids)
        if has_source:
            source = create_crops(inputs.source_images, inputs.source_labels, _SOURCE_SEED)
        else:
            source = create_crops(images, pseudo_labels, _SOURCE_SEED, unlabelled_ids)
        if not (unlabelled_ids or has_source):
            opening_steps = config.steps
    return TcAdaDataset(seed, labelled, unlabelled, source, opening, opening_steps)


def count_pseudo_label_confusion(target: ImageSet, inputs: InputsDirectory) -> Tensor:
    """Count the labelled images' cells by true class and by the federation's pseudo-label, (C, C)."""
    class_count = len(target.classes)
    counts = torch.zeros(class_count, class_count)
    for image_id in inputs.masks.list_ids():
        if image_id in inputs.supervision:
            truth = Supervision.from_mask(decode_mask(inputs.masks[image_id]), class_count)
            pseudo_labels = target.read_supervision(inputs.supervision, image_id)
            counts += truth.compute_probabilities().T @ pseudo_labels.compute_probabilities()
    return counts


def _count_masks_by_class(inputs: InputsDirectory) -> Tensor:
    """Return the number of masks that show more than a trace of each class, (VOID + 1,)."""
    counts = torch.zeros(VOID + 1)
    for image_id in inputs.masks.list_ids():
        pixel_counts = decode_mask(inputs.masks[image_id]).flatten().bincount(minlength=VOID + 1)
        counts += pixel_counts >= _MIN_CLASS_FRACTION * pixel_counts.sum()
    return counts


def estimate_class_frequencies(pseudo_label_frequencies: Sequence[float], confusion: Tensor) -> list[float]:
    """Average the class frequencies of the pseudo-labels with those of the masks, if there are any."""
    frequencies = torch.tensor(pseudo_label_frequencies) + confusion.sum(1) / confusion.sum().clamp(min=1)
    return (frequencies / frequencies.sum()).tolist()


def _write_labelled_views(context: TrainingContext) -> tuple[Store, Store]:
    """Store each labelled image and, if they are few, its mirror image: cached features cannot be flipped."""
    target = context.target
    inputs = context.directory.inputs
    images = Store(context.directory.labelled_views / "images")
    labels = Store(context.directory.labelled_views / "labels")
    labelled_ids = inputs.masks.list_ids()
    for index, image_id in enumerate(labelled_ids):
        mask = decode_mask(inputs.masks[image_id])
        is_ignored = _upsample_cells(target.compute_ignored_cells(image_id), mask.shape)
        is_partial = (mask == VOID)[~is_ignored].float().mean() > _MAX_VOID_FRACTION
        # Otherwise an image in which only the cars are labelled would teach that everything is a car.
        if is_partial and context.settings.labels.fill and image_id in inputs.supervision:
            pseudo_labels = target.read_supervision(inputs.supervision, image_id).label
            mask = mask.where(mask != VOID, _upsample_cells(pseudo_labels, mask.shape))
        views = {index: (target.images[image_id], mask)}
        if len(labelled_ids) <= _MAX_MIRRORED_IMAGES:
            mirrored = convert_to_image(target.read_pixels(image_id).flip(-1))
            views[len(labelled_ids) + index] = (encode_image(mirrored, max(mirrored.size)), mask.flip(-1))
        for view_id, (encoded_image, view_mask) in views.items():
            images[view_id] = encoded_image
            labels[view_id] = encode_supervision(Supervision.from_mask(view_mask, len(target.classes)))
    return images, labels


def _upsample_cells(cells: Tensor, size: torch.Size) -> Tensor:
    return cells.repeat_interleave(STRIDE, 0).repeat_interleave(STRIDE, 1)[: size[0], : size[1]]
