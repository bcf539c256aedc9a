"""Lookups in the Hugging Face cache, made first so that an unreachable hub does not delay or fail a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from ucda.common.errors import import_optional


def find_cached_file(repository: str, *file_names: str) -> Path | None:
    """Return the path of the first cached file in `file_names`. `repository` may end in @REVISION."""
    repository, _, revision = repository.partition("@")
    for file_name in file_names:
        path = try_to_load_from_cache(repository, file_name, revision=revision or None)
        if isinstance(path, str):
            return Path(path)
    return None


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Turn off the library's warnings and progress bars, and then restore the caller's settings."""
    library_logging = import_optional("transformers", "transformers").logging
    verbosity = library_logging.get_verbosity()
    had_progress_bar = library_logging.is_progress_bar_enabled()
    library_logging.set_verbosity_error()
    library_logging.disable_progress_bar()
    try:
        yield
    finally:
        library_logging.set_verbosity(verbosity)
        if had_progress_bar:
            library_logging.enable_progress_bar()
