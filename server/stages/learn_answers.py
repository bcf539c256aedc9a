"""Learning from a review's answers: they correct the student's predictions, and it trains on the result."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ucda.common.data import codec
from ucda.common.data.array_ops import sample_planes
from ucda.common.data.grid import STRIDE
from ucda.common.models.serialisation import load_model, read_architecture, save_model
from ucda.common.models.student import get_student_net
from ucda.common.progress import track_progress
from ucda.common.training.trainer import Trainer, TrainingConfig
from ucda.server.method.answer_correction import AnswerCorrection
from ucda.server.run.answers import Answer, group_by_image, read_answers
from ucda.server.run.results import TrainingResult
from ucda.server.stages.distil_student import create_distillation_task
from ucda.server.stages.feature_cache import FeatureCache
from ucda.server.stages.pseudo_label import build_supervision
from ucda.server.stages.training_context import TrainingContext


def build_answers_config(tune: TrainingConfig) -> TrainingConfig:
    return tune.model_copy(update={"batch_size": 2 * tune.batch_size})


def _read_class_answers(context: TrainingContext) -> tuple[list[Answer], Tensor]:
    """Return the run's answers that name a class, and their class ids."""
    answers = read_answers(context.directory.inputs.answers_file, context.target)
    answers = [answer for answer in answers if answer.class_name]
    return answers, torch.tensor(
        [context.target.classes.classes.index(answer.class_name) for answer in answers]
    )


@torch.no_grad()
def correct_pseudo_labels(
    context: TrainingContext, model_directory: Path, guide: FeatureCache | None, image_ids: range
) -> None:
    """Store the model's corrected predictions. Without a guide, only the classes are recalibrated."""
    target = context.target
    model = load_model(model_directory).move_to(context.device)
    features = context.open_feature_reader(model, fills_cache=True)
    answers, answer_ids = _read_class_answers(context)

    def predict_logits(image_id: int) -> Tensor:
        levels = features.read_batch(image_id) if features else []
        return model.compute_grid_logits(target.read_pixels(image_id)[None], features=levels)[0].cpu()

    order: list[int] = []
    answer_logits = []
    answer_features = []
    groups = group_by_image(answers, target)
    with track_progress("Correcting pseudo-labels", len(groups) + len(image_ids)) as advance:
        for image_id, (indices, points) in groups.items():
            order += indices
            answer_logits.append(sample_planes(predict_logits(image_id), points, STRIDE))
            answer_features.append(
                guide.sample_tokens(image_id, points) if guide else torch.zeros(len(points), 1)
            )
            advance()
        correction = AnswerCorrection.fit(
            torch.cat(answer_logits), torch.cat(answer_features), answer_ids[order]
        )
        for image_id in image_ids:
            logits = correction.recalibrate_logits(predict_logits(image_id).movedim(0, -1))
            if guide:
                offsets = correction.compute_offsets(guide.read_tokens(image_id).cpu())
                logits += guide.upsample_tokens_to_cells(image_id, offsets).view_as(logits)
            else:
                logits += correction.compute_offsets(torch.zeros(1, 1))
            supervision = build_supervision(context, image_id, logits)
            context.directory.corrected_pseudo_labels[image_id] = codec.encode_supervision(supervision)
            advance()


def learn_corrected_pseudo_labels(
    context: TrainingContext,
    start_directory: Path,
    image_ids: range,
    class_frequencies: Sequence[float],
    output_directory: Path,
) -> TrainingResult:
    """The classes are not balanced in the loss, because the correction has already calibrated them."""
    settings = context.settings
    model = load_model(start_directory)
    get_student_net(model).taught[_read_class_answers(context)[1]] = True
    config = build_answers_config(settings.tune)
    dataset, objective = create_distillation_task(
        replace(context, settings=settings.model_copy(update={"distil": config, "balance": 0})),
        model,
        context.directory.corrected_pseudo_labels,
        image_ids,
        class_frequencies,
        settings.labels.dropout,
    )
    trainer = Trainer(model, config, context.device)
    checkpoint_path = context.directory.answers_checkpoint_file
    context.train_model("Learning from answers", trainer, dataset, objective, checkpoint_path)
    save_model(model, read_architecture(start_directory), output_directory)
    return TrainingResult(last_loss=round(trainer.mean_loss, 4))
