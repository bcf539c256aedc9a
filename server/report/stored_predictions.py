"""What a finished run stores about its frames: its sources' predictions, and the cached features."""

from heapq import nlargest

from ucda.common.models.segmenter import Segmenter
from ucda.server.run.stored_run import StoredRun, get_first_round
from ucda.server.stages.feature_reader import FeatureReader
from ucda.server.stages.teacher_ensemble import TeacherEnsemble
from ucda.server.stages.training_context import TrainingContext


def open_cached_features(run: StoredRun, model: Segmenter) -> FeatureReader | None:
    """Return the reader of the features of `model`, if its backbone is frozen. It does not change the run."""
    context = TrainingContext(run.manifest.settings, run.directory, run.target, run.state, model.device)
    return context.open_feature_reader(model)


def open_sources(run: StoredRun, max_count: int | None = None) -> TeacherEnsemble | None:
    """Return the `max_count` most trusted sources, or None if the run does not hold their predictions."""
    if not (first_round := get_first_round(run)):
        return None
    weights = first_round.weights
    if max_count:
        weights = {name: weights[name] for name in nlargest(max_count, weights, key=weights.__getitem__)}
    return TeacherEnsemble(run.target, first_round.owners, 0, weights, run.manifest.settings.fusion)
