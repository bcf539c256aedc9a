from pathlib import Path

import pytest

from ucda.common.data.image_files import find_frames
from ucda.common.data.pairing import match_masks_to_images, pair_masks
from ucda.common.errors import UserError


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def test_exact_name_match_takes_precedence_over_stripped_suffix():
    image_paths = [Path(name) for name in ("a.jpg", "a_L.jpg", "b.jpg", "é/a.jpg", "c.jpg")]
    mask_names = ("a.png", "a_L.png", "b_L.png", "e\u0301/a.png", "train/c_jpg.rf.0f3a_mask.png")
    mask_paths = list(map(Path, mask_names))
    assert match_masks_to_images(image_paths, mask_paths, Path(), "") == dict(enumerate(mask_paths))


@pytest.mark.parametrize(
    ("image_directory", "mask_directory", "image_name", "mask_name"),
    [
        ("valid", "valid", "x_jpg.rf.01.jpg", "x_jpg.rf.01_mask.png"),
        ("valid", "valid", "x.png", "x_L.png"),
        ("valid", "valid", "x.jpg", "x.png"),
        ("valid", "valid/masks", "x.png", "x.png"),
        ("valid/frames", "valid", "x.png", "x.png"),
    ],
)
def test_masks_among_the_frames_are_not_frames(
    tmp_path, image_directory, mask_directory, image_name, mask_name
):
    pair = (tmp_path / image_directory / image_name, tmp_path / mask_directory / mask_name)
    create_files(tmp_path, *pair, "valid/_classes.csv")
    assert pair_masks(tmp_path / image_directory, tmp_path / mask_directory) == [pair]


def test_find_frames_omits_only_the_files_that_are_named_as_masks(tmp_path):
    frame_names = [
        "a.jpg",
        "face_mask.png",
        "labels/c.png",
        "left/b_leftImg8bit.png",
        "stereo_L.png",
        "stereo_R.png",
    ]
    create_files(
        tmp_path,
        *frame_names,
        "a_mask.png",
        "labels/a.png",
        "gt/b_gtFine_labelIds.png",
        "gt/b_gtFine_instanceIds.png",
    )
    assert find_frames(tmp_path) == list(map(Path, frame_names))
    with pytest.raises(UserError, match="contains only masks"):
        find_frames(tmp_path / "gt")


@pytest.mark.parametrize(
    ("pattern", "message"), [("labels/extra{}.png", "no image"), ("images/extra{}.jpg", "no mask")]
)
def test_few_unpaired_files_are_skipped_and_many_are_refused(tmp_path, caplog, pattern, message):
    create_files(
        tmp_path, *(name for index in range(20) for name in (f"images/{index}.jpg", f"labels/{index}.png"))
    )
    create_files(tmp_path, *map(pattern.format, range(3)))
    assert len(pair_masks(tmp_path / "images", tmp_path / "labels")) == 20
    assert all(text in caplog.text for text in (message, "extra0", "extra2", "Skipping"))
    create_files(tmp_path, pattern.format(3))
    with pytest.raises(UserError, match=f"{message} .* extra3.* 20 are paired"):
        pair_masks(tmp_path / "images", tmp_path / "labels")


def test_frames_that_differ_only_in_their_suffix_are_refused(tmp_path):
    create_files(tmp_path, "images/a.jpg", "images/a.png", "labels/a.png")
    with pytest.raises(UserError, match="differ only in their suffix"):
        pair_masks(tmp_path / "images", tmp_path / "labels")
