from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.ignore_masks import write_ignore_mask
from ucda.common.errors import UserError
from ucda.server.media.ignore_mask import IgnoreMask, IgnoreMasks


def test_jpeg_bilevel_alpha_and_binary_valued_masks_are_equivalent(tmp_path):
    greyscale_mask = Image.open(write_ignore_mask(tmp_path / "greyscale.png"))
    alpha_mask = Image.new("RGBA", greyscale_mask.size, "black")
    alpha_mask.putalpha(greyscale_mask)
    masks_by_name = {
        "lossy.jpg": greyscale_mask,
        "bilevel.png": greyscale_mask.convert("1"),
        "alpha.png": alpha_mask,
        "binary-valued.png": greyscale_mask.point(lambda value: value // 255),
    }
    expected = torch.from_numpy(np.array(greyscale_mask) > 0)
    for name, mask in masks_by_name.items():
        mask.save(tmp_path / name)
        assert torch.equal(IgnoreMask(tmp_path / name).get_pixel_mask((128, 192)), expected)


def test_inverted_mask_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"marks 75% .* white on black"):
        IgnoreMask(write_ignore_mask(tmp_path / "inverted.png", first_ignored_row=32))


def test_image_with_a_different_aspect_ratio_is_rejected(tmp_path):
    ignore_mask = IgnoreMask(write_ignore_mask(tmp_path / "mask.png"))
    with pytest.raises(UserError, match="different aspect ratio"):
        ignore_mask.blank_image(Image.new("RGB", (64, 96)))


def test_directory_gives_each_file_the_mask_of_its_nearest_name(tmp_path):
    for name in ("van.png", "van/rear.png", "trip.mp4.png", "night.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_ignore_mask(tmp_path / name)
    masks = IgnoreMasks(tmp_path)
    expected_names = {
        "van/front/1.jpg": "van.png",
        "van/rear/monday/1.jpg": "van/rear.png",
        "van/trip.mp4": "trip.mp4.png",
        "night.MOV": "night.png",
    }
    assert {frame: masks.find_name(Path("/frames", frame)) for frame in expected_names} == expected_names
    with pytest.raises(UserError, match=r"has no ignore mask .* Add rear.png"):
        masks.find_name(Path("/frames/bus/rear/1.jpg"))
