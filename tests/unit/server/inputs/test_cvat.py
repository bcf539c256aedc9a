import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from ucda.common.data.classes import ClassSet
from ucda.common.data.supervision import VOID
from ucda.common.errors import UserError
from ucda.server.inputs import cvat

CLASSES = ClassSet(classes=["road", "traffic sign", "<a & b>"])


def read_masks(export_path):
    readers = cvat.read_export(export_path, CLASSES)
    return {name.as_posix(): read_mask().numpy() for name, read_mask in readers.items()}


def rasterise_shapes(directory, shapes_xml, side=20):
    image_xml = f'<image id="0" name="a.jpg" width="{side}" height="{side}">{shapes_xml}</image>'
    (directory / "annotations.xml").write_text(f"<annotations>{image_xml}</annotations>")
    return read_masks(directory)["a.jpg"]


@given(arrays(np.uint8, array_shapes(min_dims=2, max_dims=2), elements=st.sampled_from([0, 1, 2, VOID])))
def test_annotations_round_trip(tmp_path_factory, mask):
    path = tmp_path_factory.getbasetemp() / "task.xml"
    path.write_bytes(cvat.encode_annotations([('día 1/"a".jpg', mask)], CLASSES))
    assert np.array_equal(read_masks(path)['día 1/"a".jpg'], mask)


def test_shapes_are_rasterised_in_z_order(tmp_path):
    mask = rasterise_shapes(
        tmp_path,
        '<mask label="Traffic_Sign" rle="1, 2, 1" left="0" top="1" width="2" height="2" z_order="2"/>'
        '<polygon label="road" points="0,0;19.5,0;19.5,9;0,9" z_order="1"/>'
        '<box label="ignore" xtl="10" ytl="4" xbr="18" ybr="6" rotation="90" z_order="3"/>'
        '<ellipse label="sign" cx="10" cy="15" rx="6" ry="2" z_order="0"/>'
        '<polyline label="anything" points="0,19;19,19"/>',
    )
    assert mask[1:3, :2].tolist() == [[0, 1], [1, 0]]
    assert (mask[2, 14], mask[5, 11], mask[15, 5], mask[11, 10], mask[19, 3]) == (VOID, 0, 1, VOID, VOID)


@pytest.mark.parametrize(
    ("shapes_xml", "side", "message"),
    [
        ('<polygon label="raod" points="0,0;5,5;0,5"/>', 20, "a.jpg: the label 'raod'.*Did you mean 'road'"),
        (
            '<mask label="road" rle="1, 99999999999" left="0" top="0" width="2" height="2"/>',
            20,
            "do not fill",
        ),
        ('<polygon label="road"/>', 20, "invalid CVAT export"),
        ("<polygon", 20, "invalid CVAT export"),
        ("", 10**5, "more than 64,000,000 pixels"),
        ('</image><track label="road"/><image name="b">', 20, "tracks.*CVAT for images"),
    ],
    ids=["unknown-label", "run-length-overflow", "missing-points", "malformed-xml", "oversized", "tracks"],
)
def test_invalid_export_error_states_the_cause(tmp_path, shapes_xml, side, message):
    with pytest.raises(UserError, match=message):
        rasterise_shapes(tmp_path, shapes_xml, side)


def test_mask_export_is_read_from_a_directory_or_a_zip_archive(tmp_path):
    directory = tmp_path / "unpacked" / "task"
    (directory / "SegmentationClass" / "day").mkdir(parents=True)
    lines = ["# label:color_rgb:parts:actions", "background:0,0,0::", "traffic sign:9,9,9::", "road:1,2,3::"]
    (directory / "labelmap.txt").write_text("\r\n".join([*lines, "unused:5,5,5::"]))
    colour_mask = Image.fromarray(np.array([[[1, 2, 3], [0, 0, 0], [9, 9, 9]]], np.uint8))
    colour_mask.save(directory / "SegmentationClass" / "day" / "a.png")
    archive_path = tmp_path / "zipped" / "task.zip"
    archive_path.parent.mkdir()
    with zipfile.ZipFile(archive_path, "w") as archive:
        for name in ("labelmap.txt", "SegmentationClass/day/a.png"):
            archive.write(directory / name, name)
    for path in (directory, directory.parent, archive_path, archive_path.parent):
        assert read_masks(path)["day/a.png"].tolist() == [[0, VOID, 1]]
    assert cvat.read_export(directory / "SegmentationClass", CLASSES) is None

    (directory / "labelmap.txt").write_text("\n".join([*lines, "road:9,9,9::"]))
    with pytest.raises(UserError, match="traffic sign and road share one colour"):
        read_masks(directory)
    archive_path.write_bytes(archive_path.read_bytes()[:-30])
    with pytest.raises(UserError, match="complete CVAT export"):
        read_masks(archive_path)


def test_undrawn_pixels_are_void_when_a_class_is_named_background(tmp_path, caplog):
    classes = ClassSet(classes=["background", "road"])
    (tmp_path / "SegmentationClass").mkdir()
    pixels = np.array([[[0, 0, 0], [1, 2, 3], [9, 9, 9]]], np.uint8)

    def write_and_read_mask(extra_lines, width):
        lines = ["background:0,0,0::", "road:1,2,3::", *extra_lines]
        (tmp_path / "labelmap.txt").write_text("\n".join(lines))
        Image.fromarray(pixels[:, :width]).save(tmp_path / "SegmentationClass" / "a.png")
        return cvat.read_export(tmp_path, classes)[Path("a.png")]().tolist()

    assert write_and_read_mask([], 2) == [[VOID, 1]]
    assert "count as unlabelled" in caplog.text
    caplog.clear()
    background_label = cvat.build_label_list(classes)[0]["name"]
    assert write_and_read_mask([f"{background_label}:9,9,9::"], 3) == [[VOID, 1, 0]]
    assert not caplog.records
