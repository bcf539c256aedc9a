"""The directories written by the released commit d36f3bb, using tests/fixtures/write_format_1.py."""

import tarfile
from pathlib import Path

_ARCHIVE_FILE = Path(__file__).parents[1] / "fixtures" / "format-1.tar.xz"
_ORIGINAL_ROOT = "/srv/pilot"


def extract_released_files(root):
    """Extract the archive into `root`, rewrite its absolute paths to match, and return `root`."""
    with tarfile.open(_ARCHIVE_FILE) as archive:
        archive.extractall(root, filter="tar")
    for path in [*root.rglob("*.toml"), *root.rglob("run.json")]:
        path.write_text(path.read_text().replace(_ORIGINAL_ROOT, str(root)))
    (run_symlink,) = root.glob("fed/runs/*/run")
    run_symlink.unlink()
    run_symlink.symlink_to(root / "remote")
    return root
