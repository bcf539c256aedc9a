import numpy as np
import pytest
from PIL import Image

from ucda.common.data.classes import ClassSet, load_classes
from ucda.common.data.mask_reader import MaskReader
from ucda.common.data.supervision import VOID
from ucda.common.errors import UserError


def save_and_read_mask(directory, mask, encoding, classes="camvid11", file_name="mask.png"):
    mask.save(directory / file_name)
    target_classes = load_classes(classes) if isinstance(classes, str) else classes
    return MaskReader.create(encoding, target_classes).read(directory / file_name).flatten().tolist()


def create_mask(*values):
    return Image.fromarray(np.array([values], np.uint8))


@pytest.mark.parametrize(
    ("encoding", "values"),
    [
        ("camvid11", (3, 1, 8, 0, 11)),
        ("cityscapes-ids", (7, 12, 27, 23, 0)),
        ("cityscapes-train-ids", (0, 3, 14, 10, 255)),
        ("idda", (6, 11, 10, 20, 23)),
    ],
)
def test_encoding_values_map_to_target_class_ids(tmp_path, encoding, values):
    assert save_and_read_mask(tmp_path, create_mask(*values), encoding) == [3, 1, 8, 0, VOID]


def test_classes_outside_the_target_set_are_void(tmp_path):
    classes = ClassSet(classes=["car", "road"])
    assert save_and_read_mask(tmp_path, create_mask(7, 26, 23), "cityscapes-ids", classes) == [1, 0, VOID]


def test_palette_indices_and_grey_rgb_values_are_read_as_ids(tmp_path):
    palette_mask = create_mask(0, 1, 2)
    palette_mask.putpalette([200, 0, 0, 0, 200, 0, 0, 0, 200])
    assert save_and_read_mask(tmp_path, palette_mask, "camvid11") == [0, 1, 2]
    assert save_and_read_mask(tmp_path, create_mask(0, 1, 2).convert("RGB"), "camvid11") == [0, 1, 2]


@pytest.mark.parametrize(
    ("mask", "encoding", "options", "message"),
    [
        (
            create_mask(7, 26),
            "cityscapes-train-ids",
            {},
            "mask.png.*: 26. It matches --encoding cityscapes-ids",
        ),
        (
            create_mask(0, 13, 255),
            "cityscapes-ids",
            {},
            "mask.png.*: 255. It matches --encoding cityscapes-train-ids",
        ),
        (create_mask(1, 2), "camvid11", {"file_name": "mask.jpg"}, "a JPEG"),
        (Image.new("RGB", (2, 2), "purple"), "camvid11", {}, r"colour \(128, 0, 128\)"),
        (create_mask((180, 130, 70)), "camvid11", {}, "red and blue swapped"),
        (create_mask(1), "camvid11", {"classes": "cityscapes19"}, "do not distinguish building, wall"),
        (create_mask(1), "citiscapes", {}, "Did you mean 'cityscapes'"),
    ],
)
def test_invalid_mask_or_encoding_raises_user_error(tmp_path, mask, encoding, options, message):
    with pytest.raises(UserError, match=message):
        save_and_read_mask(tmp_path, mask, encoding, **options)
