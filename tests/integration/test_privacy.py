"""The data that is exposed to other users, to the owners and to the terminal."""

import logging
import shutil
from functools import partial

import pytest
from PIL import Image

import ucda
from tests.support.constants import QUICK_SETTINGS
from tests.support.files import write_edited_source, write_toml
from ucda.common.data.image_files import find_images
from ucda.common.errors import UserError

CONTROL_TEXT = "\x1b]0;title\x07\x9b2J\r\u202e"


@pytest.fixture
def start_dry_run(camvid11, sources):
    return partial(
        ucda.run_adaptation, classes=camvid11, sources=sources["ucda"], settings=QUICK_SETTINGS, dry_run=True
    )


def has_control_characters(text):
    return not text.replace("\n", "").isprintable()


@pytest.mark.parametrize("directory_exists", [False, True])
def test_run_directory_has_mode_0700(start_dry_run, tmp_path, images, directory_exists):
    if directory_exists:
        (tmp_path / "run").mkdir(0o755)
    start_dry_run(images, output_directory=tmp_path / "run")
    assert (tmp_path / "run").stat().st_mode & 0o777 == 0o700


def test_image_search_skips_ucda_output_and_symlinks_to_ancestors(
    run_cli, start_dry_run, tmp_path, images, sources, finished_run
):
    frames = shutil.copytree(images, tmp_path / "frames")
    shutil.copy(frames / "b.JPG", frames / "check-point.jpg")
    (tmp_path / "external").mkdir()
    shutil.copy(frames / "a.png", tmp_path / "external" / "linked.png")
    (frames / "link").symlink_to(tmp_path / "external")
    expected_paths = find_images(frames)
    assert len(expected_paths) == 6

    shutil.copy(frames / "a.png", tmp_path / "private.png")
    (frames / "parent").symlink_to("..")
    (tmp_path / "external" / "parent").symlink_to("..")
    for output_directory in (frames, frames / "predictions"):
        assert run_cli("predict", finished_run, frames, "--out", output_directory)[0] == 0
    assert run_cli("select", finished_run, "--budget", 1, "--out", frames / "selection")[0] == 0
    run_cli("check", sources["smp"], "--images", frames, "--out", frames)
    assert (frames / "check-smp.jpg").exists()
    for _ in range(2):  # the second search also encounters the first dry run's images
        start_dry_run(frames, output_directory=frames / "run")
    assert find_images(frames) == expected_paths
    with pytest.raises(UserError, match="is the output of"):
        find_images(frames / "selection")


def test_control_characters_in_names_are_escaped(run_cli, tmp_path, sources):
    for name in ("frames", "masks"):
        (tmp_path / name).mkdir()
    frame_path = tmp_path / "frames" / f"{CONTROL_TEXT}\nok.png"
    frame_path.write_text("not an image")
    outputs = list(
        run_cli("predict", sources["ucda"], tmp_path / "frames", "--out", tmp_path / "predictions")
    )
    assert "\\u001b]0;title" in outputs[0] and "\nok" not in outputs[0]

    Image.new("RGB", (32, 32)).save(frame_path)
    Image.new("L", (32, 32)).save(tmp_path / "masks" / frame_path.name)
    class_file = write_toml(tmp_path / "c.toml", {"classes": ["sky", "road", "car", f"x{CONTROL_TEXT}"]})
    source_file = write_edited_source(sources["ucda"], tmp_path / f"{CONTROL_TEXT}.toml", {})
    config_file = write_toml(tmp_path / "settings.toml", QUICK_SETTINGS | {"rounds": 0})
    image_options = ["--images", tmp_path / "frames"]
    for command in (
        ["evaluate", source_file, *image_options, "--labels", tmp_path / "masks", "--encoding", class_file],
        ["check", source_file],
        [
            "adapt",
            "--source",
            source_file,
            *image_options,
            "--config",
            config_file,
            "--out",
            tmp_path / "run",
        ],
    ):
        exit_code, stdout, stderr = run_cli(*command, "--classes", class_file)
        assert exit_code == 0 and "\\u001b" in stdout + stderr
        outputs += [stdout, stderr]
    assert not list(filter(has_control_characters, outputs))


def test_control_characters_in_log_records_are_escaped(run_cli, caplog):
    run_cli("--help")
    logging.getLogger("third_party").error(
        "From the coordinator: %s", CONTROL_TEXT, exc_info=ValueError(CONTROL_TEXT)
    )
    assert caplog.text.count("\\u001b]0;title") == 2 and "\x07" not in caplog.text
