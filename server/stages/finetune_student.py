"""Fine-tuning a trained student on the run's ground-truth masks."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ucda.common.models.device import seed_cpu_rng
from ucda.common.models.serialisation import load_model, save_model
from ucda.common.models.student import Architecture, get_student_net
from ucda.server.run.results import TrainingResult
from ucda.server.stages.semi_supervised import train_semi_supervised
from ucda.server.stages.training_context import TrainingContext


@dataclass(frozen=True)
class StartingModel:
    directory: Path
    architecture: Architecture
    added_class_ids: list[int]
    """The classes that it is to predict as well. Ground truth can teach one that no owner predicts."""


def finetune_student(
    context: TrainingContext,
    start: StartingModel,
    image_ids: range,
    frequencies: Sequence[float],
    output_directory: Path,
) -> TrainingResult:
    settings = context.settings
    architecture = start.architecture
    with seed_cpu_rng(settings.seed):
        model = load_model(start.directory)
        backbone = get_student_net(model).backbone
        if architecture.frozen and settings.labels.adapters and not architecture.adapters:
            architecture = architecture.model_copy(update={"adapters": settings.labels.adapters})
            backbone.add_adapters(architecture.adapters)
        if not settings.labels.warm_start:
            model.net = architecture.attach_head(
                backbone, getattr(model.net, "context", None), len(model.classes)
            )
    get_student_net(model).taught[start.added_class_ids] = True
    result = train_semi_supervised(context, model, settings.tune, image_ids, frequencies)
    save_model(model, architecture, output_directory)
    return result
