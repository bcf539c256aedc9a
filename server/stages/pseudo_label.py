"""Storing a trained model's predictions as the supervision for another student."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from ucda.common.data.codec import encode_supervision
from ucda.common.data.grid import STRIDE
from ucda.common.data.masks import decode_mask
from ucda.common.data.supervision import VOID, Supervision, is_uncertain
from ucda.common.models.serialisation import load_model
from ucda.common.progress import track_progress
from ucda.common.store import Store
from ucda.server.stages.training_context import TrainingContext


@torch.no_grad()
def write_pseudo_labels(
    context: TrainingContext, model_directory: Path, image_ids: range, existing: Store | None = None
) -> None:
    """Fill the run's offline pseudo-labels. An image in `existing` keeps its supervision from there."""
    target = context.target
    output = context.directory.offline_pseudo_labels
    model = load_model(model_directory).move_to(context.device)
    features = context.open_feature_reader(model, fills_cache=True)

    def predict_supervision(image_id: int) -> bytes:
        levels = features.read_batch(image_id) if features else []
        pixels = target.read_pixels(image_id)[None]
        if (
            context.settings.student.context
        ):  # it has no edge filter, so it learns the teacher's filtered edges
            logits = avg_pool2d(model(pixels, levels).softmax(1), STRIDE, ceil_mode=True).log()
        else:
            logits = model.compute_grid_logits(pixels, features=levels)
        return encode_supervision(build_supervision(context, image_id, logits[0].cpu().movedim(0, -1)))

    with track_progress("Labelling offline", len(image_ids)) as advance:
        for image_id in image_ids:
            if image_id not in output:
                if existing and image_id in existing:
                    output[image_id] = existing[image_id]
                else:
                    output[image_id] = predict_supervision(image_id)
            advance()


def build_supervision(context: TrainingContext, image_id: int, logits: Tensor) -> Supervision:
    """Ground truth takes precedence over the logits (h, w, C), and ignored cells are void."""
    masks = context.directory.inputs.masks
    probabilities = logits.softmax(-1)
    label = probabilities.argmax(-1).to(torch.uint8)
    uncertain = is_uncertain(probabilities, context.settings.fusion.threshold)
    if image_id in masks:
        truth = Supervision.from_mask(decode_mask(masks[image_id]), len(context.target.classes)).label
        label = truth.where(truth != VOID, label)
        uncertain &= truth == VOID
    ignored = context.target.compute_ignored_cells(image_id)
    uncertain &= ~ignored
    soft_labels = probabilities[uncertain]
    return Supervision(label.masked_fill(ignored, VOID), uncertain, soft_labels, soft_labels)
