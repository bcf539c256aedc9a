import numpy as np
import pytest
from PIL import Image

from ucda.common.data.classes import ClassSet
from ucda.common.data.masks import decode_mask
from ucda.common.data.supervision import VOID
from ucda.common.errors import UserError
from ucda.common.protocol.generated import federation_pb2 as pb
from ucda.server.inputs.annotations import list_labelled_images, read_masks
from ucda.server.run.directory import ImageSetDirectory
from ucda.server.run.image_set import ImageSet
from ucda.server.run.manifest import ImageRecord

LEFT_ROAD = '<box label="road" xtl="0" ytl="0" xbr="0" ybr="1"/>'
LEFT_SKY = LEFT_ROAD.replace("road", "sky")
RIGHT_SKY = '<box label="sky" xtl="2" ytl="0" xbr="2" ybr="1"/>'


def create_target(directory, names, **record_fields):
    records = [ImageRecord(name=name, digest="", size=(2, 3), **record_fields) for name in names]
    classes = ClassSet(classes=["road", "sky", "building"])
    return ImageSet(pb.TARGET, ImageSetDirectory(directory), records, range(len(names)), classes, None)


def write_project(directory, rows):
    """Each row is an image's name, its subset and its shapes."""
    images = "".join(
        f'<image name="{name}" subset="{subset}" width="3" height="2">{shapes}</image>'
        for name, subset, shapes in rows
    )
    (directory / "annotations.xml").write_text(f"<annotations>{images}</annotations>")
    return directory / "annotations.xml"


def read_first_rows(target, labels_path, encoding=None):
    masks = read_masks(target, labels_path, encoding)
    return {image_id: decode_mask(mask)[0].tolist() for image_id, mask in masks.items()}


@pytest.mark.parametrize("copy_name", ["a.jpg", "a_1.jpg"])
@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ((LEFT_ROAD, ""), [0, VOID, VOID]),
        (("", LEFT_ROAD), [0, VOID, VOID]),
        ((LEFT_ROAD, LEFT_ROAD), [0, VOID, VOID]),
        ((LEFT_ROAD, RIGHT_SKY), [0, VOID, 1]),
    ],
)
def test_copies_of_a_frame_in_two_tasks_are_merged(tmp_path, copy_name, shapes, expected):
    target = create_target(tmp_path, ["a.jpg"])
    project = write_project(tmp_path, [("a.jpg", "Train", shapes[0]), (copy_name, "Train", shapes[1])])
    assert read_first_rows(target, project) == {0: expected}
    assert list_labelled_images(target, project) == [0]


def test_contradicting_copies_are_refused_unless_they_are_frames_of_two_subsets(tmp_path):
    project = write_project(tmp_path, [("a.jpg", "Train", LEFT_ROAD), ("a.jpg", "Test", LEFT_SKY)])
    with pytest.raises(UserError, match=r"holds a.jpg in several tasks, with different labels"):
        read_first_rows(create_target(tmp_path, ["a.jpg"]), project)
    target = create_target(tmp_path, ["Test/a.jpg", "Train/a.jpg"])
    assert read_first_rows(target, project) == {0: [1, VOID, VOID], 1: [0, VOID, VOID]}


def test_masks_follow_the_orientation_that_the_run_recorded(tmp_path):
    target = create_target(tmp_path, ["a.jpg"], orientation=3)
    Image.fromarray(np.uint8([[3, 0, 0]] * 2)).save(tmp_path / "a.png")
    with pytest.raises(UserError, match="fits both"):
        read_first_rows(target, tmp_path, "camvid11")
    assert read_first_rows(target, tmp_path, "camvid11:stored") == {0: [1, 1, 0]}
    assert read_first_rows(target, write_project(tmp_path, [("a.jpg", "", LEFT_ROAD)])) == {
        0: [0, VOID, VOID]
    }
