"""Runs on videos, on near-duplicate frames, and with an ignore mask."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
from PIL import Image

import ucda
from tests.support.constants import QUICK_SETTINGS
from tests.support.dataset_layouts import write_image_file
from tests.support.files import write_toml
from tests.support.ignore_masks import write_ignore_mask
from tests.support.scene_videos import generate_frame, write_video
from ucda.common.data.codec import decode_supervision
from ucda.common.data.images import decode_image, read_image
from ucda.common.data.supervision import VOID
from ucda.common.errors import UserError
from ucda.server.media.video import read_video_frames
from ucda.server.run.stored_run import StoredRun

SETTINGS = QUICK_SETTINGS | {"rounds": 0}


def adapt_source(source_file, image_directory, output_directory, **options):
    return ucda.run_adaptation(
        image_directory,
        classes="camvid11",
        sources=source_file,
        output_directory=output_directory,
        settings=SETTINGS,
        **options,
    )


def test_video_is_sampled_and_near_duplicate_frames_are_not_sent(run_cli, tmp_path, sources):
    video = write_video(tmp_path / "trip.MP4", [generate_frame(min(index // 5, 3)) for index in range(35)])
    run_directory = tmp_path / "run"
    command = ["adapt", "--images", video, "--classes", "camvid11", "--source", sources["ucda"]]
    command += ["--out", run_directory, "--config", write_toml(tmp_path / "config.toml", SETTINGS)]
    assert "3 of 7 frames are nearly the same" in run_cli(*command, "--fps", 2)[2]
    target = StoredRun.open(run_directory).target
    expected_names = [f"trip.MP4/{index:06d}.jpg" for index in (0, 5, 10, 15)]
    assert [target.records[image_id].name for image_id in target.ids] == expected_names
    assert target.directory.get_logits_store(0, "ucda").list_ids() == [0, 1, 2, 3]
    stored_pixels = decode_image(target.images[2]).permute(1, 2, 0).int().numpy()
    assert np.abs(stored_pixels - np.array(generate_frame(2))).mean() < 8
    assert "already finished" in run_cli(*command, "--fps", 2)[2]
    assert "fps was 2" in run_cli(*command)[0]

    (tmp_path / "masks").mkdir()
    Image.new("L", (96, 64), 3).save(tmp_path / "masks" / "000030.png")
    derived_run = ucda.finetune_model(
        run_directory,
        labels=tmp_path / "masks",
        encoding="camvid11",
        output_directory=tmp_path / "derived",
        settings={"tune": {"steps": 3}},
    )
    assert derived_run.summary.labelled == ["trip.MP4/000030.jpg"]


def test_duplicate_detection_ignores_noise_and_detects_a_small_object(tmp_path, sources):
    (tmp_path / "images").mkdir()
    original = np.array(generate_frame(0).resize((640, 360)))
    noise = np.random.default_rng(0).integers(-6, 7, original.shape)
    with_noise = (original + noise).clip(0, 255).astype(np.uint8)
    with_object = original.copy()
    with_object[200:220, 300:308] ^= 128
    for name, pixels in zip("abc", (original, with_noise, with_object), strict=True):
        Image.fromarray(pixels).save(tmp_path / "images" / f"{name}.png")
    adapt_source(sources["ucda"], tmp_path / "images", tmp_path / "run", dry_run=True)
    plan = json.loads((tmp_path / "run" / "dry-run" / "plan.json").read_text())
    assert list(plan["not_sent"]["names"].values()) == ["a.png", "c.png"]


def test_ignored_pixels_are_excluded_from_runs_predictions_and_scores(run_cli, tmp_path, sources):
    ignore_mask = write_ignore_mask(tmp_path / "mask.png")
    for colour in ("red", "blue"):
        image_directory = tmp_path / colour / "images"
        image_directory.mkdir(parents=True)
        for index in range(3):
            image = generate_frame(index)
            image.paste(colour, (0, 48, 96, 64))
            image.save(image_directory / f"{index}.png")
        adapt_source(sources["ucda"], image_directory, tmp_path / colour / "run", ignore_mask=ignore_mask)
    red_run = StoredRun.open(tmp_path / "red" / "run")
    blue_run_directory = tmp_path / "blue" / "run"
    blue_images = tmp_path / "blue" / "images"
    assert red_run.target.images[0] == StoredRun.open(blue_run_directory).target.images[0]
    pseudo_labels = decode_supervision(red_run.directory.get_supervision_store(0)[0], 11, (16, 24)).label
    assert (pseudo_labels[12:] == VOID).all()
    assert (pseudo_labels[:12] != VOID).all()
    prototypes = safetensors.torch.load(red_run.target.directory.get_prototypes_store(0, "ucda")[0])
    assert prototypes["counts"].sum() == 3 * 12 * 24
    run_cli("select", blue_run_directory, "--budget", 3, "--out", tmp_path / "selection")
    assert read_image(tmp_path / "selection" / "images" / "0.jpg").getpixel((50, 60))[2] < 130
    with pytest.raises(UserError, match="the ignore mask differs"):
        adapt_source(sources["ucda"], blue_images, blue_run_directory)

    run_cli(
        "predict", blue_run_directory, blue_images, "--out", tmp_path / "output", "--ignore-mask", ignore_mask
    )
    mask_directory = tmp_path / "output" / "masks"
    for path in mask_directory.iterdir():
        class_ids = np.array(Image.open(path))
        assert (class_ids[48:] == VOID).all()
        Image.fromarray(np.where(class_ids == VOID, 7, class_ids).astype(np.uint8)).save(path)
    command = ["evaluate", blue_run_directory, "--images", blue_images, "--labels", mask_directory, "--json"]
    command += ["--encoding", "camvid11", "--classes", "camvid11"]
    assert json.loads(run_cli(*command, "--ignore-mask", ignore_mask)[1])["miou"] == 100
    assert json.loads(run_cli(*command)[1])["miou"] < 100


def test_each_camera_has_its_own_ignore_mask_in_every_command(tmp_path, sources):
    first_ignored_rows = {"van": 32, "trip": 48, "bus": 64}
    image_directory = tmp_path / "images"
    mask_directory = tmp_path / "bonnets"
    mask_directory.mkdir()
    for seed, camera in enumerate(["van", "bus"]):
        write_image_file(image_directory / camera / "1.png", generate_frame(seed))
        write_image_file(tmp_path / "labels" / camera / "1.png", Image.new("L", (96, 64), 3))
    write_video(image_directory / "trip.mp4", [generate_frame(2)] * 2)
    for camera, row in first_ignored_rows.items():
        with pytest.raises(UserError, match=r"has no ignore mask|contains no images"):
            adapt_source(sources["ucda"], image_directory, tmp_path / "run", ignore_mask=mask_directory)
        write_ignore_mask(mask_directory / f"{camera}.png", 2 * row)
    run = adapt_source(sources["ucda"], image_directory, tmp_path / "run", ignore_mask=mask_directory)

    assert (
        ucda.predict_files(
            run, image_directory, output_directory=tmp_path / "out", ignore_mask=mask_directory
        )
        == 3
    )
    assert len(list(read_video_frames(tmp_path / "out" / "overlays" / "trip.mp4"))) == 2
    for camera in ("van", "bus"):
        void_rows = (np.array(Image.open(tmp_path / "out" / "masks" / camera / "1.png")) == VOID).all(1)
        assert np.array_equal(void_rows, np.arange(64) >= first_ignored_rows[camera])

    shutil.rmtree(mask_directory)
    derived_run = ucda.finetune_model(
        run,
        labels=tmp_path / "labels",
        encoding="camvid11",
        output_directory=tmp_path / "derived",
        settings={"tune": {"steps": 1}},
    )
    target = StoredRun.open(derived_run.directory).target
    for image_id, record in enumerate(target.records):
        row = first_ignored_rows[Path(record.name).parent.stem]
        is_blank = (target.read_pixels(image_id)[0].int() - 124).abs().amax(1) < 8
        assert is_blank.tolist() == [index >= row for index in range(64)]
        assert (~target.compute_ignored_cells(image_id)[:, 0]).sum() == row // 4


def test_12_bit_frames_are_sent_at_their_brightness_and_masks_are_not_sent(tmp_path, sources):
    frames = [np.array(generate_frame(0).convert("L")), np.array(generate_frame(1).convert("L")) // 4]
    for index, frame in enumerate(frames):
        write_image_file(tmp_path / "images" / f"{index}.tif", frame.astype(np.uint16) * 16)
        write_image_file(tmp_path / "images" / f"{index}_mask.png", frame // 64)
    adapt_source(sources["ucda"], tmp_path / "images", tmp_path / "run", dry_run=True)
    sent_frames = [Image.open(path).convert("L") for path in sorted(tmp_path.glob("run/dry-run/images/*"))]
    assert np.abs(np.int16(sent_frames) - frames).mean() < 2


def test_frames_that_differ_only_in_their_suffix_are_refused_before_the_run(tmp_path, sources):
    for name in ("f.jpg", "f.png"):
        write_image_file(tmp_path / "images" / name, generate_frame(0))
    with pytest.raises(UserError, match=r"f.jpg and f.png differ only in their suffix"):
        adapt_source(sources["ucda"], tmp_path / "images", tmp_path / "run")
    assert not (tmp_path / "run").exists()
