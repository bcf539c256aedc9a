"""Creating the guide and a new student from a run's settings."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ucda.common.models.segmenter import Segmenter
from ucda.common.models.serialisation import load_model
from ucda.common.models.student import RealtimeStudent, get_student_net
from ucda.common.training.trainer import derive_seed
from ucda.server.run.backbone_weights import locate_weights
from ucda.server.run.directory import RunDirectory
from ucda.server.run.manifest import Manifest
from ucda.server.stages.feature_cache import FeatureCache
from ucda.server.stages.training_context import TrainingContext


def create_guide(manifest: Manifest, run_directory: Path) -> Segmenter:
    """Only its frozen backbone is used."""
    guide = manifest.settings.guide
    weights = locate_weights(manifest, run_directory, "guide")
    architecture = guide.architecture.model_copy(update={"weights": weights})
    class_ids = range(len(manifest.classes))
    return architecture.create_model(manifest.classes, class_ids, guide.longest_side).eval()


def open_guide_cache(manifest: Manifest, context: TrainingContext, image_ids: range) -> FeatureCache | None:
    """Return the cache of the guide's features for those target images, or None if the run has no guide."""
    if not manifest.settings.guide.enabled:
        return None
    get_guide = partial(create_guide, manifest, context.directory.path)
    target = context.target
    return FeatureCache(context.cache_config, target.images, target.list_sizes(image_ids), get_guide)


def load_previous_student(
    manifest: Manifest, run_directory: Path, taught_class_ids: Sequence[int]
) -> Segmenter:
    """Return the student that a run on new frames starts from, which also keeps the classes that it knew.

    A real-time student has no teacher to continue, so that teacher is new.
    """
    previous = load_model(RunDirectory(run_directory).inputs.parent_model)
    taught = get_student_net(previous).taught
    taught[list(taught_class_ids)] = True
    if isinstance(previous.net, RealtimeStudent) and not manifest.settings.student.context:
        return create_student(manifest, run_directory, taught.nonzero().flatten().tolist())
    return previous


def create_student(manifest: Manifest, run_directory: Path, taught_class_ids: Sequence[int]) -> Segmenter:
    settings = manifest.settings
    if settings.student.frozen or settings.student.context:
        longest_side = settings.guide.longest_side
    elif settings.student.zoom > 1:
        longest_side = manifest.longest_target_side
    else:
        longest_side = settings.size
    weights = locate_weights(manifest, run_directory, "student")
    architecture = settings.student.model_copy(update={"weights": weights})
    seed = derive_seed(settings.seed, 0)
    shares_guide_weights = settings.student.context == settings.guide.backbone
    context_weights = locate_weights(manifest, run_directory, "guide") if shares_guide_weights else None
    return architecture.create_model(manifest.classes, taught_class_ids, longest_side, seed, context_weights)
