"""A damaged file in a run directory is either rebuilt or named in an error."""

import shutil
from functools import partial
from pathlib import Path

import pytest

import ucda
from tests.support.constants import QUICK_SETTINGS, STUDENT_WEIGHTS
from ucda.common.errors import UserError


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.fixture
def run_directory(tmp_path, finished_run):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture
def resume_run(run_directory, images, camvid11, sources):
    return partial(
        ucda.run_adaptation,
        images,
        classes=camvid11,
        sources=list(sources.values()),
        output_directory=run_directory,
        settings=QUICK_SETTINGS,
    )


@pytest.mark.parametrize(
    ("deleted_directory", "truncated_file"),
    [("model", None), ("model", "student.pt"), (None, STUDENT_WEIGHTS), (None, "summary.json")],
)
def test_resume_rebuilds_the_model_and_summary(
    run_directory, finished_run, resume_run, deleted_directory, truncated_file
):
    if deleted_directory:
        shutil.rmtree(run_directory / deleted_directory)
    if truncated_file:
        truncate_file(run_directory / truncated_file)
    assert resume_run().summary.health.round == QUICK_SETTINGS["rounds"]
    assert (run_directory / STUDENT_WEIGHTS).read_bytes() == (finished_run / STUDENT_WEIGHTS).read_bytes()


@pytest.mark.parametrize("damage_file", [truncate_file, Path.unlink], ids=["truncated", "deleted"])
@pytest.mark.parametrize(
    "relative_path",
    [
        "images/000001.bin",
        "supervision/2/000001.bin",
        "logits/0/smp/000001.bin",
        "prototypes/0/smp/000000.bin",
    ],
)
def test_resume_error_names_the_damaged_file(run_directory, resume_run, damage_file, relative_path):
    shutil.rmtree(run_directory / "model")
    damage_file(run_directory / relative_path)
    with pytest.raises(UserError, match=relative_path):
        resume_run()


def test_finetune_and_predict_report_the_damaged_file_and_remedy(run_cli, run_directory, images, tmp_path):
    truncate_file(run_directory / "summary.json")
    settings = {"student": QUICK_SETTINGS["student"]}
    with pytest.raises(UserError, match=r"summary\.json: damaged\. The `ucda adapt` command"):
        ucda.finetune_model(run_directory, output_directory=tmp_path / "derived", settings=settings)
    shutil.rmtree(run_directory / "model")
    error_text, _, _ = run_cli("predict", run_directory, images, "--out", tmp_path / "predictions")
    assert "model: is missing or incomplete" in error_text
