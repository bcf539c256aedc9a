"""Freeing the disk that a run's feature cache takes."""

import shutil
from pathlib import Path

from ucda.api.arguments import StrPath, isolate_call
from ucda.server.inputs.resume import lock_run_directory
from ucda.server.run.directory import RunDirectory
from ucda.server.run.stored_run import require_finished


@isolate_call
def delete_features(run: StrPath) -> int:
    """Delete a finished run's feature cache, which later commands then recompute as they need it.

    It returns the number of bytes freed. Files that a derived run also holds stay on the disk for that run.
    """
    directory = RunDirectory(Path(run))
    require_finished(directory)
    with lock_run_directory(directory.path):
        if directory.features.is_symlink() or not directory.features.exists():
            return 0
        statuses = [path.stat() for path in directory.features.glob("*/*")]
        shutil.rmtree(directory.features)
    return sum(status.st_size for status in statuses if status.st_nlink == 1)
