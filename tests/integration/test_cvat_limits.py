"""The size limits on a CVAT export's annotations.xml."""

import tracemalloc
import zipfile

import pytest

from ucda.common.data.classes import ClassSet
from ucda.common.errors import UserError
from ucda.server.inputs import cvat


@pytest.mark.parametrize(
    ("build_body", "message"),
    [
        (lambda: b"<a/>" * 2_100_000, "2,000,000 elements"),
        (lambda: b"<a>" * 100_000, "32 levels"),
        (lambda: b"".join(b"<a%d/>" % index for index in range(100_000)), "1,000 distinct"),
        (lambda: b'<a b="' + b"x" * 2**24, "bytes in one element"),
        (lambda: b'<image name="a" width="1" height="1">' + b"<box/>" * 60_000, "50,000 shapes"),
    ],
    ids=["elements", "depth", "names", "attribute", "shapes"],
)
def test_oversized_annotations_are_rejected_in_bounded_memory(tmp_path, build_body, message):
    with zipfile.ZipFile(tmp_path / "task.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("annotations.xml", b"<annotations>" + build_body() + b"</annotations>")
    classes = ClassSet(classes=["road", "sky"])
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=message):
            cvat.read_export(tmp_path / "task.zip", classes)
        _, peak_bytes = tracemalloc.get_traced_memory()
        assert peak_bytes < 40 * 2**20
    finally:
        tracemalloc.stop()
