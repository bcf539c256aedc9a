"""The images and videos that a user gives as one input."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from ucda.common.data import image_files
from ucda.common.data.images import find_white_level, read_image
from ucda.server.media import video


@dataclass(frozen=True)
class MediaFiles:
    directory: Path
    names: list[Path]
    """The images and videos, relative to `directory`."""

    @classmethod
    def find(cls, path: Path) -> "MediaFiles":
        """`path` is a directory or a single video."""
        if path.is_file() and video.is_video(path):
            return cls(path.parent, [Path(path.name)])
        return cls(path, image_files.find_frames(path, (*image_files.SUFFIXES, *video.SUFFIXES)))

    @property
    def image_names(self) -> list[Path]:
        return [name for name in self.names if not video.is_video(name)]

    @property
    def video_names(self) -> list[Path]:
        return [name for name in self.names if video.is_video(name)]

    def find_white_level(self) -> int | None:
        return find_white_level([self.directory / name for name in self.image_names])

    def read_frames(
        self, name: Path, fps: float, white_level: int | None
    ) -> Iterator[tuple[int, Image.Image]]:
        """Yield the index and the upright image of a video's sampled frames, or of an image's only one."""
        path = self.directory / name
        if video.is_video(name):
            yield from ((index, image) for index, _, image in video.read_video_frames(path, fps))
        else:
            yield 0, read_image(path, white_level)
