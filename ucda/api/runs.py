"""The public view of a run directory."""

from dataclasses import dataclass
from pathlib import Path

from ucda.api.arguments import StrPath, isolate_call
from ucda.server.run.directory import RunDirectory
from ucda.server.run.manifest import Manifest
from ucda.server.run.settings import Settings
from ucda.server.run.stored_run import require_finished
from ucda.server.run.summary_schema import Summary


@dataclass(frozen=True)
class Run:
    """A run directory. It is path-like, so every function that takes a run or a model accepts it."""

    directory: Path
    """An absolute path."""

    def __fspath__(self) -> str:
        return str(self.directory)

    @property
    def summary(self) -> Summary:
        """The contents of summary.json. Raises UserError for a dry run."""
        return _read_summary(RunDirectory(self.directory))

    @property
    def settings(self) -> Settings:
        """Every setting, as resolved."""
        return Manifest.load(RunDirectory(self.directory)).settings

    @property
    def model_directory(self) -> Path:
        return RunDirectory(self.directory).model

    @property
    def report_file(self) -> Path:
        return RunDirectory(self.directory).report_file


@isolate_call
def load_run(directory: StrPath) -> Run:
    """Open a finished run. Raises UserError if `directory` holds none."""
    _read_summary(RunDirectory(Path(directory)))
    return Run(Path(directory).resolve())


def _read_summary(directory: RunDirectory) -> Summary:
    require_finished(directory)
    return Summary.load(directory.summary_file)
