from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support.scene_videos import generate_frame, write_video
from ucda.common.errors import UserError
from ucda.server.media import video
from ucda.server.media.video import read_video_frames


def test_truncated_video_and_playlist_are_rejected_by_name(tmp_path):
    frames = [generate_frame(0)] * 3
    valid_video = write_video(tmp_path / "valid.ts", frames)
    (tmp_path / "truncated.mp4").write_bytes(write_video(tmp_path / "a.mp4", frames).read_bytes()[:900])
    (tmp_path / "playlist.mp4").write_text(f"ffconcat version 1.0\nfile {valid_video.name}\n")
    assert len(list(read_video_frames(valid_video))) == 3
    for name in ("truncated.mp4", "playlist.mp4"):
        with pytest.raises(UserError, match=f"{name}: truncated or invalid video"):
            list(read_video_frames(tmp_path / name))


def encode_h264(path, frames, configure_stream=lambda stream: None, **container_options):
    """Write `frames` at 5 frames per second, with a key frame in each second."""
    with av.open(path, "w", **container_options) as container:
        options = {"preset": "ultrafast", "g": "5", "qp": "5"}
        stream = container.add_stream(
            "libx264", 5, width=frames[0].width, height=frames[0].height, options=options
        )
        configure_stream(stream)
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    return path


def create_grey_frames(levels, size=(64, 48)):
    return [av.VideoFrame.from_image(Image.new("RGB", size, (level,) * 3)) for level in levels]


def read_grey_levels(path, fps=None):
    return [round(image.getpixel((9, 9))[0], -1) for _, _, image in read_video_frames(path, fps)]


@pytest.mark.parametrize(
    "second_options",
    [{}, {"output_ts_offset": "3600"}, {"output_ts_offset": "0.4"}],
)
def test_joined_segments_share_one_clock(tmp_path, second_options):
    first = encode_h264(tmp_path / "1.ts", create_grey_frames(range(0, 100, 10)))
    second = encode_h264(tmp_path / "2.ts", create_grey_frames(range(100, 200, 10)), options=second_options)
    (joined := tmp_path / "joined.ts").write_bytes(
        first.read_bytes() + second.read_bytes() + first.read_bytes()
    )
    assert [elapsed for _, elapsed, _ in read_video_frames(joined)] == pytest.approx(np.arange(30) / 5)
    assert read_grey_levels(joined, 1) == [0, 50, 100, 150, 0, 50]


@pytest.mark.parametrize("packet_index", [3, 13])
def test_damaged_packet_costs_only_its_own_frame(tmp_path, caplog, packet_index):
    path = encode_h264(tmp_path / "clip.mp4", create_grey_frames(range(0, 200, 10)))
    with av.open(path) as container:
        offset, size = [(packet.pos, packet.size) for packet in container.demux(video=0)][packet_index]
    data = path.read_bytes()
    path.write_bytes(data[:offset] + bytes(size) + data[offset + size :])
    assert read_grey_levels(path, 1) == [0, 50, 100, 150]
    assert "clip.mp4: skipped 1 damaged packet(s), and read 19 frames" in caplog.text


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_frames_follow_the_display_matrix_and_the_pixel_aspect_ratio(tmp_path, degrees, is_mirrored):
    def configure_stream(stream):
        stream.set_display_rotation(degrees, hflip=is_mirrored)
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    stored = Image.new("RGB", (64, 48))
    stored.paste("white", (0, 0, 32, 24))
    path = encode_h264(tmp_path / "clip.mp4", [av.VideoFrame.from_image(stored)], configure_stream)
    expected = stored.resize((96, 48)).rotate(degrees, expand=True)
    expected = ImageOps.mirror(expected) if is_mirrored else expected
    ((_, _, image),) = read_video_frames(path)
    assert np.abs(np.int16(image) - np.int16(expected)).mean() < 3


@pytest.mark.parametrize(
    ("size", "matrix", "tag"),
    [
        ((1280, 720), "itu709", 2),
        ((720, 576), "itu601", 2),
        ((1280, 720), "itu601", 6),
        ((64, 48), "itu709", 1),
    ],
)
def test_colour_matrix_follows_the_tag_or_else_the_frame_size(tmp_path, size, matrix, tag):
    def configure_stream(stream):
        stream.codec_context.colorspace = tag

    colour = (30, 200, 60)
    frame = av.VideoFrame.from_image(Image.new("RGB", size, colour))
    frame = frame.reformat(format="yuv420p", dst_colorspace=matrix, dst_color_range="MPEG")
    frame.colorspace = tag
    ((_, _, image),) = read_video_frames(encode_h264(tmp_path / "clip.mp4", [frame], configure_stream))
    assert image.getpixel((9, 9)) == pytest.approx(colour, abs=3)
    video.write_video(tmp_path / "overlay.mp4", [(0, image)])
    ((_, _, image),) = read_video_frames(tmp_path / "overlay.mp4")
    assert image.getpixel((9, 9)) == pytest.approx(colour, abs=6)


def test_segment_with_another_stream_number_is_read(tmp_path):
    first = encode_h264(tmp_path / "1.ts", create_grey_frames([50] * 10))
    second = encode_h264(
        tmp_path / "2.ts", create_grey_frames([150] * 10), options={"mpegts_start_pid": "512"}
    )
    (tmp_path / "joined.ts").write_bytes(first.read_bytes() + second.read_bytes())
    assert read_grey_levels(tmp_path / "joined.ts", 1) == [50, 50, 150, 150]


def test_frames_are_cropped_as_the_container_says(tmp_path):
    path = encode_h264(tmp_path / "clip.mkv", create_grey_frames([50]))
    # Matroska's DisplayUnit = 4 becomes PixelCropBottom = 8.
    path.write_bytes(path.read_bytes().replace(b"\x54\xb2\x81\x04", b"\x54\xaa\x81\x08"))
    assert [image.size for _, _, image in read_video_frames(path)] == [(64, 40)]
