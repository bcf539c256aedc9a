import io
import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from tests.support.dataset_layouts import encode_16_bit_png
from ucda.common.data import images as images_module
from ucda.common.data.image_files import find_images
from ucda.common.data.images import convert_to_image, decode_image, encode_image, find_white_level, read_image
from ucda.common.errors import UserError
from ucda.common.parallel import read_files_parallel

GREY_PIXELS = np.arange(20 * 30, dtype=np.uint8).reshape(20, 30)
RGB_IMAGE = Image.fromarray(GREY_PIXELS).convert("RGB")
# EXIF orientation → the transposition from the upright image to the stored pixels.
STORED_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def test_find_images_skips_hidden_files_other_suffixes_and_symlink_loops(tmp_path):
    for name in ["b/x.JPG", "a é/x.jpg", "a é/._x.jpg", "Thumbs.db", ".DS_Store", ".cache/y.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert [path.as_posix() for path in find_images(tmp_path)] == ["a é/x.jpg", "b/x.JPG"]


@pytest.mark.parametrize(
    ("file_name", "image"),
    [
        ("grey.png", Image.fromarray(GREY_PIXELS)),
        ("alpha.png", RGB_IMAGE.convert("RGBA")),
        ("palette.png", Image.fromarray(GREY_PIXELS).convert("P")),
        ("cmyk.tif", RGB_IMAGE.convert("CMYK")),
        ("16-bit.png", Image.fromarray(GREY_PIXELS.astype(np.uint16) * 257)),
    ],
)
def test_read_image_converts_any_mode_to_rgb(tmp_path, file_name, image):
    image.save(tmp_path / file_name)
    assert np.array_equal(read_image(tmp_path / file_name), RGB_IMAGE)


def test_encoded_image_is_oriented_downscaled_and_has_no_metadata(tmp_path):
    path = tmp_path / "image.jpg"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.Make] = "secret camera"
    RGB_IMAGE.resize((300, 200)).save(path, exif=exif, comment="secret location", icc_profile=b"secret")
    data = encode_image(read_image(path), 150)
    assert decode_image(data).shape == (3, 150, 100)
    assert b"secret" in path.read_bytes()
    assert b"secret" not in data


def test_all_invalid_image_files_are_reported_in_one_error(tmp_path, monkeypatch):
    monkeypatch.setattr(images_module, "MAX_PIXELS", 1000)
    buffer = io.BytesIO()
    RGB_IMAGE.save(buffer, "JPEG")
    (tmp_path / "truncated.jpg").write_bytes(buffer.getvalue()[:-40])
    (tmp_path / "empty.png").touch()
    RGB_IMAGE.resize((40, 40)).save(tmp_path / "oversized.png")
    RGB_IMAGE.save(tmp_path / "good.png")
    message = r"empty.png: empty.*\n.*oversized.png: has more than.*\n.*truncated.jpg: unreadable"
    with pytest.raises(UserError, match=message):
        read_files_parallel(read_image, sorted(tmp_path.iterdir()))


def assert_converts_to(value, expected_pixels):
    image = convert_to_image(value)
    assert image.mode == "RGB"
    assert np.array_equal(image, expected_pixels)


# A side of at least 5 cannot be mistaken for the channel axis.
@given(
    seed=st.integers(0, 10_000),
    height=st.integers(5, 24),
    width=st.integers(5, 24),
    orientation=st.sampled_from(list(STORED_TRANSPOSITIONS)),
)
def test_convert_to_image_returns_same_pixels_for_every_representation(seed, height, width, orientation):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    for array in (pixels, pixels.transpose(2, 0, 1)):
        for typed_array in (array, array.astype(np.int64), array / 255, (array / 255).astype(np.float32)):
            assert_converts_to(typed_array, pixels)
            assert_converts_to(torch.from_numpy(typed_array), pixels)
    assert_converts_to((torch.from_numpy(pixels) / 255).requires_grad_(), pixels)
    assert_converts_to(Image.fromarray(pixels), pixels)

    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    buffer = io.BytesIO()
    Image.fromarray(pixels).transpose(STORED_TRANSPOSITIONS[orientation]).save(buffer, "PNG", exif=exif)
    oriented_image = Image.open(buffer)
    assert_converts_to(oriented_image, pixels)
    assert oriented_image.getexif()[ExifTags.Base.Orientation] == orientation  # the argument is unchanged


def test_convert_to_image_replicates_grey_channel():
    for array in (GREY_PIXELS, GREY_PIXELS[..., None], GREY_PIXELS[None]):
        assert_converts_to(array, RGB_IMAGE)
        assert_converts_to(torch.from_numpy(array), RGB_IMAGE)
    assert_converts_to(Image.fromarray(GREY_PIXELS), RGB_IMAGE)


def test_convert_to_image_drops_alpha_channel():
    pixels = np.random.default_rng(0).integers(256, size=(6, 8, 4), dtype=np.uint8)
    for value in (pixels, torch.from_numpy(pixels).permute(2, 0, 1), Image.fromarray(pixels)):
        assert_converts_to(value, pixels[..., :3])


def test_convert_to_image_reads_ambiguous_array_as_hwc_and_ambiguous_tensor_as_chw():
    pixels = np.random.default_rng(0).integers(256, size=(3, 8, 3), dtype=np.uint8)
    assert_converts_to(pixels, pixels)
    assert_converts_to(torch.from_numpy(pixels), pixels.transpose(1, 2, 0))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        pytest.param(torch.linspace(-2, 2, 192).view(3, 8, 8), "Do not normalise it", id="normalised"),
        pytest.param(np.full((8, 8, 3), 255.0), "floats from 0 to 1", id="float-above-1"),
        pytest.param(np.full((8, 8, 3), 256), "integers from 0 to 255", id="integer-above-255"),
        pytest.param(np.where(np.eye(8), np.nan, 0.5), "values out of range", id="nan"),
        pytest.param(np.zeros((8, 8, 3), bool), "dtype bool", id="bool"),
        pytest.param(torch.zeros(1, 3, 8, 8), r"shape \(1, 3, 8, 8\), expected one image", id="batch"),
        pytest.param(np.zeros((0, 8, 3)), r"shape \(0, 8, 3\), expected one image", id="empty"),
        pytest.param([[0, 0], [0, 0]], "got list, expected a path, a PIL image", id="list"),
    ],
)
def test_convert_to_image_rejects_invalid_value(value, message):
    with pytest.raises(UserError, match=message):
        convert_to_image(value)


def encode_png_chunk(chunk_type, data):
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [9_000, 10_000, 100_000])
def test_oversized_image_is_rejected_from_its_header(tmp_path, side):
    header = encode_png_chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + encode_png_chunk(b"IDAT", b""))
    with pytest.raises(UserError, match="more than 64,000,000 pixels"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize("bit_count", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("file_format", ["grey.png", "grey.tif", "colour.png"])
def test_wide_samples_are_scaled_by_one_rule_for_the_whole_set(tmp_path, bit_count, file_format):
    day_frame = np.random.default_rng(0).integers(256, size=(4, 6, 3))
    frames = [day_frame, day_frame // 8]
    paths = [tmp_path / f"{name}-{file_format}" for name in ("day", "night")]
    for path, frame in zip(paths, frames, strict=True):
        if file_format == "colour.png":
            path.write_bytes(encode_16_bit_png(frame << (bit_count - 8)))
        else:
            frame[...] = frame[..., :1]
            Image.fromarray((frame[..., 0] << (bit_count - 8)).astype(np.uint16)).save(path)
    white_level = find_white_level(paths)
    assert white_level == 2**bit_count - 1
    assert np.array_equal([read_image(path, white_level) for path in paths], frames)


def test_float_samples_and_a_stuck_pixel_keep_their_brightness(tmp_path):
    Image.fromarray(np.float32([[0, 0.2, 1]])).save(tmp_path / "float.tif")
    Image.fromarray(np.uint16([[0, 51 * 16, 4095, 65535]])).save(tmp_path / "stuck.png")
    assert np.array(read_image(tmp_path / "float.tif"))[0, :, 0].tolist() == [0, 51, 255]
    assert np.array(read_image(tmp_path / "stuck.png"))[0, :, 0].tolist() == [0, 51, 255, 255]
