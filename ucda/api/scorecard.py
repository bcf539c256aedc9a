"""`ucda node scorecard`: scoring an owner's model and its refined copy on the owner's private data."""

from dataclasses import replace
from pathlib import Path

from ucda.api.arguments import DeviceName, create_dataset
from ucda.api.evaluate import evaluate_models
from ucda.api.predictor import load_model
from ucda.clients.scorecard import PrivateScores, Scorecard
from ucda.clients.source_file import SOURCE_FILE, Source
from ucda.clients.state import OwnerRunState
from ucda.common.data.label_encodings import split_encoding_name
from ucda.common.models.segmenter import Segmenter


def _locate_class_file(name: str, directory: Path) -> Path | str:
    """A class file's path is relative to the source file. A built-in name is returned as it is."""
    return directory / name if (directory / split_encoding_name(name)[0]).is_file() else name


def update_private_scores(source: Source, run: OwnerRunState, device: DeviceName) -> None:
    """Score both models on the source file's [scorecard] data, unless the scorecard has those scores."""
    data = source.config.scorecard
    if not (data and run.refined_directory.exists()):
        return
    directory = source.path.parent
    encoding = _locate_class_file(data.encoding, directory)
    dataset = create_dataset(directory / data.images, directory / data.labels, encoding)
    data_digest = f"{dataset.compute_digest()} {data.classes}"
    scorecard = Scorecard.load(run)
    if scorecard.private_scores and scorecard.private_scores.data_digest == data_digest:
        return
    original = load_model(source.path, device=device)
    refined = load_model(run.refined_directory / SOURCE_FILE, device=device)
    assert isinstance(original.model, Segmenter) and isinstance(refined.model, Segmenter)
    # The copy's frame height suits the coordinator's frames, and would confound the comparison on these.
    refined.model.preprocessing = original.model.preprocessing
    before, after = evaluate_models(
        # A [class_map] is for the coordinator's classes.
        [replace(predictor, source=None) for predictor in (original, refined)],
        images=dataset.images,
        labels=dataset.labels,
        encoding=encoding,
        classes=_locate_class_file(data.classes, directory) if data.classes else original.classes,
    )
    scorecard = Scorecard.load(run)
    scorecard.private_scores = PrivateScores(
        data_digest=data_digest,
        miou_before=before.miou,
        miou_after=after.miou,
        iou_before=before.iou,
        iou_after=after.iou,
    )
    scorecard.save(run)
