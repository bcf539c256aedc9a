"""Runs in format 1, as the released commit d36f3bb wrote them, open and resume under the same commands."""

import numpy as np
import pytest
import torch

import ucda
from tests.support.files import read_audit_log, read_files
from tests.support.released_files import extract_released_files
from ucda.common.data.images import convert_to_tensor, read_image
from ucda.common.models.serialisation import load_model
from ucda.server.run.results import TrainingResult
from ucda.server.run.stored_run import StoredRun

ADAPT_COMMAND = "adapt --images frames --classes camvid11 --config settings.toml --source source.toml"
FINETUNE_COMMAND = "adapt --from finished --labels masks --encoding camvid11 --config tune.toml"


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The working directory, which contains the released files."""
    monkeypatch.chdir(extract_released_files(tmp_path))
    return tmp_path


def read_training_result(run_directory, stage):
    return StoredRun.open(run_directory).state.get_result(stage, TrainingResult)


def test_finished_run_and_its_model_open_without_modification(run_cli, root):
    files_before = read_files(root / "finished")
    validation_options = "--val-images val --val-labels val-masks --encoding camvid11"
    assert "already finished" in run_cli(*f"{ADAPT_COMMAND} {validation_options} --out finished".split())[2]
    pixels = convert_to_tensor(read_image(root / "val/4.png"))[None]
    with torch.no_grad():
        logits = load_model(root / "finished/model").compute_grid_logits(pixels)
    np.testing.assert_allclose(logits, np.load(root / "logits.npy"), rtol=1e-4, atol=1e-4)
    assert ucda.load_run("finished").summary.quality_check.status == "unknown"
    assert run_cli("select", "finished", "--budget", 2, "--out", "selection")[0] == 0
    (refined_source_file,) = root.glob("finished/owners/acme/*/refined/source.toml")
    assert run_cli("check", refined_source_file)[0] == 0
    assert read_files(root / "finished") == files_before


@pytest.mark.parametrize(("run_name", "source_count"), [("finished", 1), ("finetuned", 0)])
def test_released_run_can_be_reviewed(root, run_name, source_count):
    ucda.predict_files("source.toml", "frames", output_directory="oracle", classes="camvid11")
    options = {"oracle_labels": "oracle/masks", "encoding": "camvid11", "question_count": 30}
    review = ucda.review_run(run_name, output_file="answers.jsonl", **options)
    assert (review.answer_count, len(review.sources)) == (30, source_count)
    assert ucda.load_run(run_name).summary.review == review


def test_interrupted_run_resumes_from_the_owners_checkpoint(run_cli, root):
    assert run_cli(*ADAPT_COMMAND.split(), "--out", "interrupted")[0] == 0
    assert sum(entry.get("steps", 0) for entry in read_audit_log(root / "interrupted/owners/acme")) == 2
    expected_loss = read_training_result(root / "finished", "distil").last_loss
    loss = read_training_result(root / "interrupted", "distil").last_loss
    assert loss == pytest.approx(expected_loss, rel=0.02)


def test_interrupted_run_rejects_changed_settings(run_cli, root):
    assert "seed was 5, now 6" in run_cli(*ADAPT_COMMAND.split(), "--seed", 6, "--out", "interrupted")[0]


def test_interrupted_finetuning_resumes_with_its_stored_settings(run_cli, root):
    assert run_cli(*FINETUNE_COMMAND.split(), "--out", "finetune-interrupted")[0] == 0
    assert ucda.load_run("finetune-interrupted").settings == ucda.load_run("finetuned").settings
    expected_loss = read_training_result(root / "finetuned", "learn").last_loss
    loss = read_training_result(root / "finetune-interrupted", "learn").last_loss
    assert loss == pytest.approx(expected_loss, rel=0.02)


def test_new_run_inherits_the_overrides_of_a_released_parent(root):
    run = ucda.finetune_model("finished", labels="masks", encoding="camvid11", output_directory="new")
    settings = run.settings
    assert (settings.seed, settings.labels.dropout, settings.tune.steps) == (5, 0.1, 20)
    assert (settings.labels.ema, settings.labels.retain, settings.tune.batch_size) == (0.75, True, 8)


def test_finetuned_run_can_be_repeated_and_continued(root):
    options = {"labels": "masks", "encoding": "camvid11"}
    ucda.finetune_model(
        "finished", **options, settings="finetuned/settings.toml", output_directory="repeated"
    )
    expected_stages = StoredRun.open(root / "finetuned").state.stages.keys()
    stages = StoredRun.open(root / "repeated").state.stages.keys()
    assert stages >= expected_stages and "distil" not in stages
    ucda.finetune_model("finetuned", **options, settings="tune.toml", output_directory="next")
    assert read_training_result(root / "next", "learn").kept_optimiser
