"""The files that a new run shares with the finished run that it starts from."""

from ucda.common.atomic_io import link_file
from ucda.server.run.directory import RunDirectory, compute_feature_file_name
from ucda.server.run.stored_run import StoredRun, get_first_round


def link_features(earlier: RunDirectory, directory: RunDirectory) -> None:
    """Share the cached features of the images that both runs have."""
    if earlier.features.is_symlink():  # a linked cache belongs to neither run
        return
    images = directory.target.images
    names = {compute_feature_file_name(images[image_id]) for image_id in images.list_ids()}
    for path in earlier.features.glob("*/*"):
        if path.name in names:
            link_file(path, directory.features / path.relative_to(earlier.features))


def link_first_round(parent: StoredRun, directory: RunDirectory) -> None:
    """Share the sources' predictions before refinement, which a review of the new run scores."""
    source = parent.directory.target
    first_round = get_first_round(parent)
    for name in first_round.weights if first_round else ():
        for store in (source.get_logits_store(0, name), source.get_prototypes_store(0, name)):
            for path in map(store.get_path, store.list_ids()):
                link_file(path, directory.path / path.relative_to(source.path))
