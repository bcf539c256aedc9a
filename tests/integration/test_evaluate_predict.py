"""`ucda evaluate` and `ucda predict`."""

import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from torchmetrics.classification import MulticlassJaccardIndex

from tests.support.files import read_files
from tests.support.scene_videos import generate_frame, write_video
from ucda.api import predict as predict_api
from ucda.common.data.image_files import find_images
from ucda.common.data.images import read_image
from ucda.server.media.video import read_video_frames


@pytest.fixture
def labels(images, tmp_path):
    """A directory with a random camvid11 mask for each of `images`."""
    rng = np.random.default_rng(0)
    for name in find_images(images):
        path = (tmp_path / "labels" / name).with_suffix(".png")
        path.parent.mkdir(parents=True, exist_ok=True)
        with Image.open(images / name) as image:
            Image.fromarray(rng.integers(12, size=image.size[::-1], dtype=np.uint8)).save(path)
    return tmp_path / "labels"


@pytest.fixture
def evaluate_options(images, labels):
    return ["--images", images, "--labels", labels, "--encoding", "camvid11", "--classes", "camvid11"]


def read_pixels(path):
    with Image.open(path) as image:
        return torch.from_numpy(np.array(image)).long()


def test_evaluate_matches_torchmetrics_on_the_masks_from_predict(
    run_cli, finished_run, sources, images, labels, evaluate_options, tmp_path
):
    models = [finished_run, sources["smp"]]
    exit_code, stdout, _ = run_cli("evaluate", *models, *evaluate_options, "--json")
    assert exit_code == 0
    for model, line in zip(models, stdout.splitlines(), strict=True):
        output_directory = tmp_path / model.stem
        assert run_cli("predict", model, images, "--out", output_directory, "--classes", "camvid11")[0] == 0
        metric = MulticlassJaccardIndex(11, average=None, ignore_index=11)
        for name in find_images(labels):
            metric.update(read_pixels(output_directory / "masks" / name), read_pixels(labels / name))
        expected_ious = 100 * metric.compute()
        score = json.loads(line)
        assert list(score) == ["model", "miou", "iou"]
        assert score["model"] == str(model)
        assert list(score["iou"].values()) == pytest.approx(expected_ious.tolist(), abs=0.006)
        assert score["miou"] == pytest.approx(expected_ious.mean().item(), abs=0.006)
        assert score["miou"] > 0


def test_evaluate_names_a_mask_of_the_wrong_size(run_cli, finished_run, labels, evaluate_options):
    Image.new("L", (9, 7)).save(labels / "b.png")
    assert "b.png: is 9×7, but its image is 96×64" in run_cli("evaluate", finished_run, *evaluate_options)[0]


def test_evaluate_rejects_an_unfinished_run(run_cli, finished_run, evaluate_options, tmp_path):
    (tmp_path / "run").mkdir()
    shutil.copy(finished_run / "run.json", tmp_path / "run")
    assert "not finished" in run_cli("evaluate", tmp_path / "run", *evaluate_options)[0]


def test_predict_rejects_a_newer_model_format(run_cli, finished_run, images, tmp_path):
    model_directory = shutil.copytree(finished_run / "model", tmp_path / "model")
    config_file = model_directory / "config.json"
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | {"format": 99}))
    assert "has format 99" in run_cli("predict", model_directory, images, "--out", tmp_path / "output")[0]


def test_predict_preserves_relative_paths_and_image_sizes(run_cli, finished_run, camvid11, images, tmp_path):
    assert run_cli("predict", finished_run, images, "--out", tmp_path)[0] == 0
    untaught_ids = {camvid11.classes.index(name) for name in ("pole", "traffic sign", "fence", "rider")}
    for name in find_images(images):
        image = read_pixels(images / name)
        mask = read_pixels(tmp_path / "masks" / name.with_suffix(".png"))
        overlay = read_pixels(tmp_path / "overlays" / name.with_suffix(".jpg"))
        assert mask.shape == image.shape[:2]
        assert untaught_ids.isdisjoint(mask.unique().tolist())
        expected_overlay = 0.45 * image + 0.55 * torch.tensor(camvid11.build_palette())[mask]
        assert (overlay - expected_overlay).abs().mean() < 10


def test_predict_accepts_a_single_image_and_never_overwrites(run_cli, finished_run, images, tmp_path):
    assert run_cli("predict", finished_run, images / "a.png", "--out", tmp_path)[0] == 0
    original_files = read_files(tmp_path)
    assert {path.as_posix() for path in original_files} == {"masks/a.png", "overlays/a.jpg"}
    assert "would overwrite" in run_cli("predict", finished_run, images, "--out", tmp_path)[0]
    assert read_files(tmp_path) == original_files


def test_interrupted_predict_resumes_only_with_the_same_inputs(
    run_cli, finished_run, sources, images, tmp_path, monkeypatch
):
    output_directory = tmp_path / "output"
    arguments = [images, "--out", output_directory]
    with monkeypatch.context() as patch:
        patch.setattr(predict_api, "draw_overlay", Mock(side_effect=OSError("interrupted")))
        assert "interrupted" in run_cli("predict", finished_run, *arguments)[0]
    assert list((output_directory / "masks").rglob("*.png"))
    assert "another model, images or options" in run_cli("predict", sources["ucda"], *arguments)[0]
    assert run_cli("predict", finished_run, *arguments)[0] == 0
    assert run_cli("predict", finished_run, images, "--out", tmp_path / "expected")[0] == 0
    assert read_files(output_directory) == read_files(tmp_path / "expected")
    assert "would overwrite" in run_cli("predict", finished_run, *arguments)[0]


def test_overlay_video_preserves_the_input_timestamps(run_cli, tmp_path, finished_run):
    video = write_video(tmp_path / "trip.avi", [generate_frame(seed) for seed in range(5)])
    frame_path = tmp_path / "frame.png"
    _, _, input_frame = list(read_video_frames(video))[3]
    input_frame.save(frame_path)
    output_directory = tmp_path / "output"
    for input_path in (video, frame_path):
        assert run_cli("predict", finished_run, input_path, "--out", output_directory)[0] == 0
    overlay_frames = list(read_video_frames(output_directory / "overlays" / "trip.mp4"))
    assert [timestamp for _, timestamp, _ in overlay_frames] == pytest.approx([0, 0.1, 0.2, 0.3, 0.4])
    expected_overlay = np.array(read_image(output_directory / "overlays" / "frame.jpg"), int)
    _, _, overlay_frame = overlay_frames[3]
    assert np.abs(np.array(overlay_frame) - expected_overlay).mean() < 8
    assert np.abs(np.array(input_frame) - expected_overlay).mean() > 8
    assert "would overwrite" in run_cli("predict", finished_run, video, "--out", output_directory)[0]
