"""Decodes frames from video files, and encodes frames as video."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from math import floor, inf
from pathlib import Path
from typing import Any

from PIL import Image

from ucda.common.atomic_io import open_atomic
from ucda.common.data.images import MAX_PIXELS
from ucda.common.errors import UserError, get_first_line, import_optional, prefix_errors
from ucda.common.progress import logger
from ucda.server.media.video_display import BT709, convert_for_display

SUFFIXES = (".mp4", ".mov", ".m4v", ".avi", ".mkv", ".webm", ".ts", ".mts")
# Without this list, a playlist with a video suffix would make FFmpeg open other files or URLs.
_DEMUXER_OPTIONS = {"format_whitelist": "mov,avi,matroska,mpegts"}
# Joined MPEG-TS segments may number their streams differently.
_DEMUXER_OPTIONS["merge_pmt_versions"] = "1"
_TIME_BASE = Fraction(1, 90_000)
# A larger step between timestamps, in seconds, is the start of another segment.
_MAX_BACKWARD_STEP = 0.5
_MAX_MPEGTS_FORWARD_STEP = 10


def is_video(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


@contextmanager
def _open_video_stream(path: Path) -> Iterator[Any]:
    """Yield the file's main video stream, and convert FFmpeg errors to UserError."""
    av = import_optional("av", "video")
    try:
        with path.open("rb") as file, av.open(file, options=_DEMUXER_OPTIONS) as container:
            if not container.streams.video:
                raise UserError(f"{path}: contains no video stream. Remove it.")
            yield container.streams.best("video") or container.streams.video[0]
    except av.FFmpegError as error:
        cause = error.strerror or get_first_line(error)
        raise UserError(f"{path}: truncated or invalid video ({cause}). Replace or remove it.") from None


def count_frames(path: Path) -> int:
    with _open_video_stream(path) as stream:
        return stream.frames or sum(packet.size > 0 for packet in stream.container.demux(stream))


def read_video_frames(path: Path, fps: float | None = None) -> Iterator[tuple[int, float, Image.Image]]:
    """Yield each frame's index, time in seconds and upright image.

    With `fps`, only the first frame of each interval of 1 / `fps` seconds is yielded.
    """
    last_interval_index = -1
    with _open_video_stream(path) as stream:
        stream.codec_context.thread_type = "AUTO"
        stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        for frame_index, (elapsed, frame) in enumerate(_time_frames(stream, _decode_frames(stream, path))):
            interval_index = floor(elapsed * fps + 1e-6) if fps else frame_index
            if interval_index > last_interval_index:
                last_interval_index = interval_index
                with prefix_errors(path):
                    image = convert_for_display(frame, stream)
                yield frame_index, elapsed, image
    if last_interval_index < 0:
        raise UserError(f"{path}: contains no frames. Replace or remove it.")


def _decode_frames(stream: Any, path: Path) -> Iterator[Any]:
    """Yield every frame that can be decoded. Raise the decoder's error only if there is none."""
    av = import_optional("av", "video")
    last_error = None
    error_count = 0
    frame_count = 0
    for packet in stream.container.demux(stream):
        try:
            frames = packet.decode()
        except av.FFmpegError as error:
            last_error = error
            error_count += 1
            continue
        frame_count += len(frames)
        yield from frames
    if last_error and not frame_count:
        raise last_error
    if error_count:
        logger.warning(f"{path}: skipped {error_count} damaged packet(s), and read {frame_count} frames.")


def _time_frames(stream: Any, frames: Iterable[Any]) -> Iterator[tuple[float, Any]]:
    """Yield each frame with the seconds since the first, on one clock over all joined segments."""
    frame_duration = 1 / float(stream.guessed_rate or 25)
    max_forward_step = _MAX_MPEGTS_FORWARD_STEP if stream.container.format.name == "mpegts" else inf
    elapsed = -frame_duration
    segment_start = None
    offset = 0.0
    for frame in frames:
        if frame.time is None:
            elapsed += frame_duration
        else:
            step = frame.time - offset - elapsed
            if (
                segment_start is None
                or frame.time == segment_start
                or not -_MAX_BACKWARD_STEP < step < max_forward_step
            ):
                segment_start = frame.time
                offset = frame.time - elapsed - frame_duration
            elapsed = max(elapsed, frame.time - offset, 0)
        yield elapsed, frame


def write_video(path: Path, frames: Iterable[tuple[float, Image.Image]]) -> None:
    """Write (time in seconds, image) pairs as H.264 in MP4. Sides are cropped to even lengths for players."""
    av = import_optional("av", "video")
    last_pts = -1
    with open_atomic(path) as file, av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", 30, options={"preset": "veryfast"})
        stream.codec_context.time_base = _TIME_BASE
        stream.codec_context.colorspace = BT709
        for timestamp, image in frames:
            cropped_image = image.crop((0, 0, image.width // 2 * 2, image.height // 2 * 2))
            if last_pts < 0:
                stream.codec_context.width, stream.codec_context.height = cropped_image.size
            frame = av.VideoFrame.from_image(cropped_image).reformat(
                format="yuv420p", dst_colorspace="itu709", dst_color_range="MPEG"
            )
            last_pts = max(last_pts + 1, round(timestamp / _TIME_BASE))
            frame.time_base = _TIME_BASE
            frame.pts = last_pts
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
