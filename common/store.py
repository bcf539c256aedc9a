"""A directory with one file for each image."""

from pathlib import Path

from ucda.common.atomic_io import write_bytes


class Store:
    """A persistent mapping from an image id to bytes, with one file per id."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def get_path(self, image_id: int) -> Path:
        return self.directory / f"{image_id:06d}.bin"

    def __contains__(self, image_id: int) -> bool:
        return self.get_path(image_id).exists()

    def __getitem__(self, image_id: int) -> bytes:
        return self.get_path(image_id).read_bytes()

    def __setitem__(self, image_id: int, data: bytes) -> None:
        write_bytes(self.get_path(image_id), data)

    def get_byte_count(self, image_id: int) -> int:
        """Return the size of the stored file, or 0 if it does not exist."""
        return self.get_path(image_id).stat().st_size if image_id in self else 0

    def list_ids(self) -> list[int]:
        return sorted(int(path.stem) for path in self.directory.glob("*.bin"))
