"""Blurring frames before any owner gets them."""

import io
import json

import numpy as np
import pytest
from PIL import Image

import ucda
from tests.support.constants import QUICK_SETTINGS
from tests.support.dataset_layouts import write_image_file
from tests.support.files import read_files
from tests.support.protocol import intercept_messages
from ucda.common.models.device import select_device
from ucda.server.media import anonymiser
from ucda.server.media.anonymiser import DetectorAnonymiser, Region, blur_regions

SETTINGS = QUICK_SETTINGS | {"rounds": 0}


def erase_image(image):
    return Image.new("RGB", image.size)


def is_erased(data):
    return not np.asarray(Image.open(io.BytesIO(data))).any()


@pytest.fixture
def sent_images(monkeypatch):
    images = []
    intercept_messages(
        monkeypatch, lambda request, *_: images.extend(item.data for item in request.put_images.images)
    )
    return images


def test_owners_get_only_anonymised_frames(run_quick_adaptation, sources, images, tmp_path, sent_images):
    write_image_file(tmp_path / "val" / "a.jpg", Image.open(images / "b.JPG").rotate(180))
    write_image_file(tmp_path / "val" / "a.png", Image.new("L", (96, 64), 3))
    options = {
        "validation_images": tmp_path / "val",
        "validation_labels": tmp_path / "val",
        "encoding": "camvid11",
    }
    options |= {"sources": sources["ucda"], "settings": SETTINGS, "anonymiser": f"{__name__}:erase_image"}
    directory = run_quick_adaptation(dry_run=True, **options).directory
    shown_images = read_files(directory / "dry-run" / "images").values()
    run_quick_adaptation(**options)
    assert len(sent_images) == 5 and all(map(is_erased, sent_images))
    assert sorted(sent_images) == sorted(shown_images)
    assert not any(map(is_erased, read_files(directory / "images").values()))
    with pytest.raises(ucda.UserError, match="has begun to send its frames"):
        (directory / "ledger.json").write_text(
            (directory / "ledger.json").read_text().replace("send images", "x")
        )
        run_quick_adaptation(**options | {"anonymiser": None})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("missing_module:blur", "Cannot import the anonymiser"),
        (lambda image: None, "did not return a PIL image"),
        (lambda image: 1 / 0, "failed .division by zero"),
    ],
)
def test_nothing_is_sent_if_the_anonymiser_fails(
    run_quick_adaptation, sources, sent_images, function, message
):
    with pytest.raises(ucda.UserError, match=message):
        run_quick_adaptation(sources=sources["ucda"], anonymiser=function)
    assert not sent_images


def test_federation_blurs_by_default_and_stops_without_the_detector(
    run_cli, images, sources, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(anonymiser, "find_cached_file", lambda *_: tmp_path / "model.safetensors")
    run_cli("federation", "init", "fed", "--address", "localhost:1")
    for name in ("a", "b"):
        run_cli("node", "init", name, "--invitation", "fed/invitation.toml", "--source", sources["ucda"])
        run_cli("federation", "add", "fed", name, f"{name}/owner.pub")
    options = {"classes": "camvid11", "federation": "fed", "output_directory": "run", "settings": SETTINGS}
    options |= {"owners": "B", "purpose": "A pilot", "dry_run": True}
    with pytest.raises(ucda.UserError, match=r"Cannot load .* nothing was sent"):
        ucda.run_adaptation(images, **options)
    assert not (tmp_path / "run" / "dry-run").exists()
    ucda.run_adaptation(images, blur=False, **options)
    plan = json.loads((tmp_path / "run" / "dry-run" / "plan.json").read_text())
    assert (list(plan["recipients"]), plan["anonymiser"], plan["sent"]["purpose"]) == (["b"], None, "A pilot")
    with pytest.raises(ucda.UserError, match="'c' is not on the roster"):
        ucda.run_adaptation(images, **options | {"owners": ["a", "c"]})


def test_blur_removes_the_detail_inside_a_region_and_nothing_else():
    pixels = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    blurred = np.asarray(blur_regions(Image.fromarray(pixels), [Region((-5, 0, 32, 64), 16)]))
    assert blurred[:, :32].std() < 10 and (blurred[:, 32:] == pixels[:, 32:]).all()


def test_detector_covers_the_head_of_a_near_person(streets):
    from benchmarks.anonymisation import list_head_boxes, read_labelled_frames

    frames = read_labelled_frames(streets / "kitti" / "train", "cityscapes-ids")
    image, head_boxes = next((image, boxes) for image, mask in frames if (boxes := list_head_boxes(mask, 80)))
    blurred = DetectorAnonymiser(select_device())(image)
    for box in head_boxes:
        before, after = (np.asarray(each.crop(box), float) for each in (image, blurred))
        assert np.abs(np.diff(after, axis=1)).mean() < np.abs(np.diff(before, axis=1)).mean() / 2
