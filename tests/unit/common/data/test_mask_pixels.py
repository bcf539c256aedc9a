"""Masks whose values are in a palette, one channel or one bit, and class files that declare their values."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageColor

from ucda.common.data.classes import load_classes
from ucda.common.data.label_encodings import load_encoding
from ucda.common.data.mask_reader import MaskReader
from ucda.common.data.supervision import VOID
from ucda.common.errors import UserError

CITYSCAPES = load_classes("cityscapes19")


def create_mask(*values):
    return Image.fromarray(np.array([values], np.uint8))


def create_palette_mask(indices, palette):
    mask = create_mask(*indices)
    mask.putpalette([channel for colour in palette for channel in colour])
    return mask


def repack_colours(colours):
    """Return the pixels as an optimiser saves them, with a palette of only the colours in use."""
    palette = list(dict.fromkeys(colours))
    return create_palette_mask([palette.index(colour) for colour in colours], palette)


def read_masks(directory, masks, encoding, classes=CITYSCAPES):
    paths = [directory / f"{index}.png" for index in range(len(masks))]
    for path, mask in zip(paths, masks, strict=True):
        mask.save(path)
    reader = MaskReader.create(str(encoding), classes, paths)
    return [reader.read(path).flatten().tolist() for path in paths]


def read_with_class_file(directory, masks, text):
    (directory / "classes.toml").write_text(text)
    return read_masks(
        directory, masks, directory / "classes.toml", load_classes(str(directory / "classes.toml"))
    )


@given(
    encoding_name=st.sampled_from(
        ["cityscapes-ids", "bdd100k", "idda", "synthia", "mapillary", "mapillary-2.0"]
    ),
    class_ids=st.lists(st.integers(0, 18), max_size=19).map(lambda class_ids: [*class_ids, 0]),
)
def test_repacked_palette_of_colours_is_read_by_colour(tmp_path_factory, encoding_name, class_ids):
    mask = repack_colours([CITYSCAPES.build_palette()[class_id] for class_id in class_ids])
    assert read_masks(tmp_path_factory.mktemp("masks"), [mask], encoding_name) == [class_ids]


@pytest.mark.parametrize(
    ("encoding", "colours", "expected"),
    [
        ("cityscapes-ids", [(26, 26, 26), (7, 7, 7), (0, 0, 0)], [13, 0, VOID]),
        ("cityscapes-ids", [(20, 20, 20), (0, 0, 0)], [7, VOID]),
        ("bdd100k", [(255, 255, 255), (13, 13, 13), (0, 0, 0)], [VOID, 13, 0]),
        ("bdd100k", [(255, 255, 255), (0, 0, 0)], [VOID, 0]),
        ("idda", [(10, 0, 0), (7, 0, 0), (0, 0, 0)], [13, 0, VOID]),
    ],
)
def test_values_are_read_alike_from_rgb_and_from_a_repacked_palette(tmp_path, encoding, colours, expected):
    masks = [repack_colours(colours), create_mask(*colours), create_mask(*colours).convert("RGBA")]
    assert read_masks(tmp_path, masks, encoding) == [expected] * 3


def test_display_palettes_leave_the_indices_as_values(tmp_path, camvid11):
    # Pascal VOC's palette has some of CamVid's colours, at other indices.
    voc_palette = [
        [128 * (index >> bit & 1) + 64 * (index >> (bit + 3) & 1) for bit in range(3)] for index in range(21)
    ]
    for palette in (voc_palette, [[23 * index] * 3 for index in range(12)], [[0, 0, 0]] * 4):
        mask = create_palette_mask([0, 1, 3], palette)
        assert read_masks(tmp_path, [mask], "camvid11", camvid11) == [[0, 1, 3]]


def test_published_palette_keeps_a_void_value_that_shares_a_class_colour(tmp_path):
    palette = list(map(ImageColor.getrgb, load_encoding("gta5").palette))
    assert read_masks(tmp_path, [create_palette_mask([17, 18, 34], palette)], "gta5") == [[5, VOID, VOID]]


def test_repacked_palettes_of_unknown_colours_or_values_are_refused(tmp_path):
    masks = [repack_colours([(1, 200, 3), (200, 9, 9)]), repack_colours([(200, 9, 9), (1, 200, 3)])]
    with pytest.raises(UserError, match=r"1.png: its palette .* repacked.*\[colours\]"):
        read_masks(tmp_path, masks, "bdd100k")
    with pytest.raises(UserError, match=r"its palette holds values .*: 26.*cityscapes-ids"):
        read_masks(tmp_path, [repack_colours([(7, 7, 7), (26, 26, 26)])], "bdd100k")


def test_mapillary_versions_are_told_apart(tmp_path):
    values = [21, 24, 27, 30, 61, 92, 108, 123]
    expected = [0, 1, 2, 11, 10, 6, 13, VOID]
    palette = list(map(ImageColor.getrgb, load_encoding("mapillary-2.0").palette))
    masks = [create_mask(*values), create_palette_mask(values, palette)]
    assert read_masks(tmp_path, masks, "mapillary-2.0") == [expected] * 2
    assert read_masks(tmp_path, masks[1:], "mapillary") == [expected]
    with pytest.raises(UserError, match=r"It matches --encoding mapillary-2\.0"):
        read_masks(tmp_path, masks[:1], "mapillary")
    (tmp_path / "v2.0" / "labels").mkdir(parents=True)
    with pytest.raises(UserError, match=r"Write --encoding mapillary-2\.0"):
        read_masks(tmp_path / "v2.0" / "labels", [create_mask(21)], "mapillary")


TWO_CLASSES = 'classes = ["other", "road"]\n'


def test_255_in_two_class_masks_is_refused_until_it_is_declared(tmp_path):
    masks = [create_mask(0, 255), create_mask(0, 0)]
    with pytest.raises(UserError, match=r"255 may be 'road' or void") as error:
        read_with_class_file(tmp_path, masks, TWO_CLASSES)
    as_class, as_void = str(error.value).partition("write ")[2].removesuffix(".").split(", or ")
    assert read_with_class_file(tmp_path, masks, TWO_CLASSES + as_class) == [[0, 1], [0, 0]]
    assert read_with_class_file(tmp_path, masks, TWO_CLASSES + as_void) == [[0, VOID], [0, 0]]


def test_255_is_void_if_another_mask_has_it_beside_1(tmp_path):
    masks = [create_mask(0, 255), create_mask(1, 255)]
    assert read_with_class_file(tmp_path, masks, TWO_CLASSES) == [[0, VOID], [1, VOID]]


@pytest.mark.parametrize("declaration", ["", "values = { road = 255 }", "values = { road = 1 }"])
def test_white_in_a_bilevel_mask_is_the_second_class(tmp_path, declaration):
    masks = [create_mask(255, 0).convert("1"), repack_colours([(255, 255, 255), (0, 0, 0)])]
    assert read_with_class_file(tmp_path, masks, TWO_CLASSES + declaration) == [[1, 0]] * 2


def test_black_is_not_void_unasked_if_the_first_class_has_no_colour(tmp_path):
    masks = [create_mask((0, 0, 0), (0, 255, 0))]
    colours = '[colours]\nroad = "lime"\n'
    with pytest.raises(UserError, match="black may be 'other'"):
        read_with_class_file(tmp_path, masks, TWO_CLASSES + colours)
    assert read_with_class_file(tmp_path, masks, f'{TWO_CLASSES}{colours}other = "black"') == [[0, 1]]
    assert read_with_class_file(tmp_path, masks, f'{TWO_CLASSES}void = ["black"]\n{colours}') == [[VOID, 1]]


def test_value_with_two_meanings_is_refused(tmp_path):
    with pytest.raises(UserError, match="mask value 0 has two meanings"):
        read_with_class_file(tmp_path, [], TWO_CLASSES + "values = { road = 0 }")


def test_roboflow_class_table_is_an_encoding_and_contradicts_another(tmp_path, caplog):
    table_path = tmp_path / "_classes.csv"
    table_path.write_text("Pixel Value, Class\r\n0, background\r\n1, car\r\n2, Traffic-Sign\r\n", "utf-8-sig")
    assert read_masks(tmp_path, [create_mask(0, 1, 2)], table_path) == [[VOID, 13, 7]]
    assert "no target class matches: background" in caplog.text
    with pytest.raises(UserError, match=r"gives car the value 1.*Write --encoding .*_classes.csv"):
        read_masks(tmp_path, [create_mask(0, 1, 2)], "bdd100k")
