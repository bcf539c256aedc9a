"""Selecting images to label, and derived runs that fine-tune on their masks or distil another student."""

import csv
import json
import shutil
from contextlib import suppress

import numpy as np
import pytest
import torch
from PIL import Image

import ucda
from tests.support.constants import STUDENT_WEIGHTS, TINY_VIT
from tests.support.files import read_files, write_toml
from tests.support.interruption import interrupt_after_each_checkpoint
from ucda.common.errors import UserError
from ucda.common.models.serialisation import load_model, read_architecture
from ucda.demo import synthetic_scenes
from ucda.server.run.directory import RunDirectory
from ucda.server.stages.training_context import TrainingContext

FINETUNING_SETTINGS = {"checkpoint_steps": 2, "tune": {"steps": 6, "crop": [32, 48]}}
DISTILLATION_SETTINGS = {
    "student": {"backbone": "test_resnet", "pretrained": False, "width": 8},
    "distil": {"steps": 4, "batch_size": 4, "crop": [32, 48]},
}
IMAGE_NAMES = ["=1+1.png", *(f"day/{index}.png" for index in range(5)), "night/0.png"]


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory, camvid11):
    """Holds images/ and labels/, in the camvid11 encoding."""
    directory = tmp_path_factory.mktemp("scenes")
    rng = np.random.default_rng(0)
    class_ids = np.array([camvid11.find_ids(name)[0] for name in synthetic_scenes.CLASSES], np.uint8)
    for name in IMAGE_NAMES:
        image, mask = synthetic_scenes.generate_street_scene("daylight", rng)
        for subdirectory, content in {"images": image, "labels": Image.fromarray(class_ids[mask])}.items():
            path = directory / subdirectory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            content.resize((120, 80), Image.Resampling.NEAREST).save(path)
    return directory


@pytest.fixture(scope="module")
def parent_run(dataset_directory, camvid11, sources):
    """The directory of a run whose only source has random weights and the classes sky, road and car."""
    settings = {
        "size": 96,
        "rounds": 0,
        "guide": TINY_VIT | {"passes": 0},
        "fusion": {"scales": []},
        "student": TINY_VIT | {"frozen": True, "width": 16},
        "distil": {"steps": 4, "crop": [32, 48]},
    }
    return ucda.run_adaptation(
        dataset_directory / "images",
        classes=camvid11,
        sources=sources["ucda"],
        output_directory=dataset_directory / "run",
        settings=settings,
    ).directory


@pytest.fixture
def copy_masks(tmp_path, dataset_directory):
    """Adds the named images' masks to `tmp_path`/masks, and returns that directory."""

    def copy_to_mask_directory(*names):
        for name in names:
            (tmp_path / "masks" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(dataset_directory / "labels" / name, tmp_path / "masks" / name)
        return tmp_path / "masks"

    return copy_to_mask_directory


def finetune_on_masks(run, labels, output_directory, settings=None, **options):
    return ucda.finetune_model(
        run,
        labels=labels,
        encoding="camvid11",
        output_directory=output_directory,
        settings=settings,
        **options,
    )


def read_ranked_names(selection_directory):
    with (selection_directory / "ranking.csv").open(encoding="utf-8") as file:
        return [row["image"] for row in csv.DictReader(file)]


def test_two_rounds_of_selection_cvat_labelling_and_finetuning(
    run_cli, tmp_path, parent_run, dataset_directory, copy_masks
):
    parent_files = read_files(parent_run)
    assert run_cli("select", parent_run, "--budget", 7, "--out", tmp_path / "all")[0] == 0
    assert run_cli("select", parent_run, "--budget", 2, "--out", tmp_path / "two")[0] == 0
    ranking = read_ranked_names(tmp_path / "all")
    assert sorted(ranking) == ["./=1+1.png", *IMAGE_NAMES[1:]]
    assert read_ranked_names(tmp_path / "two") == ranking[:2]
    assert read_files(tmp_path / "all" / "images") == read_files(dataset_directory / "images")
    assert Image.open(tmp_path / "two" / "masks" / ranking[0]).size == (120, 80)
    assert Image.open(tmp_path / "two" / "contact-sheet.jpg").width > 1000
    assert json.loads((tmp_path / "two" / "selection.json").read_text())["diversity"] > 0

    cvat_export = tmp_path / "two" / "cvat"
    run_cli("select", parent_run, "--budget", 2, "--labels", cvat_export, "--out", tmp_path / "next")
    assert read_ranked_names(tmp_path / "next") == ranking[2:4]
    first_run = tmp_path / "first"
    config_file = write_toml(tmp_path / "config.toml", FINETUNING_SETTINGS)
    exit_code, _, stderr = run_cli(
        "adapt", "--from", parent_run, "--labels", cvat_export, "--config", config_file, "--out", first_run
    )
    assert exit_code == 0
    assert "with 2 labelled images" in stderr
    scores = ucda.load_run(first_run).summary.labelled_scores
    assert f"{scores.before.miou:.1f} mIoU before, and {scores.after.miou:.1f} after" in stderr
    assert "Quality check: unknown" in stderr
    assert read_files(parent_run) == parent_files

    assert "only 5 images without" in run_cli("select", first_run, "--budget", 6, "--out", tmp_path / "x")[0]
    run_cli("select", first_run, "--budget", 2, "--out", tmp_path / "rdkc", "--method", "rdkc")
    selected_names = read_ranked_names(tmp_path / "rdkc")
    assert set(selected_names).isdisjoint(ranking[:2])
    second_run = finetune_on_masks(
        first_run, copy_masks(*selected_names), tmp_path / "second", FINETUNING_SETTINGS
    )
    assert len(second_run.summary.labelled) == 4
    assert list(second_run.summary.owners) == ["ucda"]
    checkpoint = torch.load(RunDirectory(second_run.directory).finetuning_checkpoint_file)
    assert {int(state["step"]) for state in checkpoint["optimiser"]["state"].values()} == {12}


def test_finetuning_learns_a_class_that_no_owner_predicts(
    tmp_path, parent_run, dataset_directory, copy_masks, camvid11
):
    settings = {"tune": {"steps": 60, "crop": [64, 96], "head_lr": 0.02, "freeze_batch_norm": False}}
    run = finetune_on_masks(parent_run, copy_masks(*IMAGE_NAMES[:3]), tmp_path / "derived", settings)
    parent_score, derived_score = ucda.evaluate_models(
        [parent_run, run],
        images=dataset_directory / "images",
        labels=dataset_directory / "labels",
        encoding="camvid11",
        classes=camvid11,
    )
    assert parent_score.iou["building"] == 0
    assert derived_score.iou["building"] > 30
    assert derived_score.miou > parent_score.miou + 10
    assert "building" not in run.summary.untaught_classes
    assert "fence" in run.summary.untaught_classes


def test_pseudo_labels_fill_only_partially_labelled_masks(tmp_path, parent_run, copy_masks, monkeypatch):
    first_batches = []

    def record_first_batch(_context, _title, _trainer, dataset, *_):
        first_batches.append(dataset[0])

    monkeypatch.setattr(TrainingContext, "train_model", record_first_batch)
    mask_directory = copy_masks(IMAGE_NAMES[1])
    mask_path = mask_directory / IMAGE_NAMES[1]
    partial_mask = np.where(np.array(Image.open(mask_path)) == 0, 4, 11).astype(np.uint8)
    Image.fromarray(partial_mask).save(mask_path)
    finetune_on_masks(parent_run, mask_directory, tmp_path / "partial")
    assert {4} < set(first_batches[0].labelled.target.label.unique().tolist()) <= {4, 0, 3, 8}

    nearly_complete_mask = np.full((80, 120), 4, np.uint8)
    nearly_complete_mask[:12] = 11
    Image.fromarray(nearly_complete_mask).save(mask_path)
    finetune_on_masks(parent_run, mask_directory, tmp_path / "nearly-complete")
    assert set(first_batches[1].labelled.target.label.unique().tolist()) == {4, 255}


@pytest.mark.parametrize("has_source_data", [False, True], ids=["without-source-data", "with-source-data"])
def test_interrupted_derived_run_resumes_to_identical_weights(
    tmp_path, parent_run, dataset_directory, copy_masks, monkeypatch, has_source_data
):
    settings = FINETUNING_SETTINGS | DISTILLATION_SETTINGS | {"labels": {"adapters": 0}}
    source_options = {}
    if has_source_data:
        settings["labels"] = {"adapters": 2}
        source_options = {
            "source_images": dataset_directory / "images",
            "source_labels": dataset_directory / "labels",
            "source_encoding": "camvid11",
        }
    mask_directory = copy_masks(IMAGE_NAMES[0])
    uninterrupted_directory = tmp_path / "uninterrupted"
    finetune_on_masks(parent_run, mask_directory, uninterrupted_directory, settings, **source_options)

    saved_paths = interrupt_after_each_checkpoint(monkeypatch)
    resumed_directory = tmp_path / "resumed"
    for _ in range(6):
        with suppress(KeyboardInterrupt):
            finetune_on_masks(parent_run, mask_directory, resumed_directory, settings, **source_options)
    assert len(saved_paths) == 5
    expected_weights = (uninterrupted_directory / STUDENT_WEIGHTS).read_bytes()
    assert (resumed_directory / STUDENT_WEIGHTS).read_bytes() == expected_weights
    assert read_architecture(resumed_directory / "model").backbone == "test_resnet"
    adapters = load_model(resumed_directory / "teacher").net.backbone.adapters
    assert bool(adapters) == has_source_data
    assert all(adapter.up.weight.any() for adapter in adapters)

    copy_masks(IMAGE_NAMES[2])
    with pytest.raises(UserError, match=r"the mask of day/1.png is new"):
        finetune_on_masks(parent_run, mask_directory, resumed_directory, settings, **source_options)


def test_distilled_run_supports_selection_and_finetuning(run_cli, tmp_path, finished_run):
    distilled_run = tmp_path / "distilled"
    config_file = write_toml(tmp_path / "config.toml", DISTILLATION_SETTINGS)
    options = ["--student", "test_efficientnet", "--config", config_file, "--out", distilled_run]
    assert run_cli("adapt", "--from", finished_run, *options)[0] == 0
    assert read_architecture(distilled_run / "model").backbone == "test_efficientnet"
    assert run_cli("select", distilled_run, "--budget", 4, "--out", tmp_path / "selection")[0] == 0
    run = finetune_on_masks(
        distilled_run, tmp_path / "selection" / "masks", tmp_path / "finetuned", FINETUNING_SETTINGS
    )
    assert len(RunDirectory(run.directory).inputs.masks.list_ids()) == 4


@pytest.mark.parametrize(
    ("name", "size", "value", "message"),
    [
        ("unknown.png", (120, 80), 0, "no image in the run .* for unknown.png"),
        ("0.png", (120, 80), 0, "0.png could belong to day/0.png, night/0.png"),
        ("1.png", (80, 120), 0, "1.png: is 80×120, but day/1.png is 120×80"),
        ("1.png", (120, 80), 77, "1.png: contains values outside the encoding 'camvid11': 77"),
        ("1.png", (120, 80), 11, "no pixel has one of the run's classes"),
    ],
    ids=["unmatched-name", "ambiguous-name", "wrong-size", "invalid-value", "all-void"],
)
def test_invalid_mask_is_rejected_before_the_run_directory_is_created(
    tmp_path, parent_run, name, size, value, message
):
    Image.new("L", size, value).save(tmp_path / name)
    with pytest.raises(UserError, match=message):
        finetune_on_masks(parent_run, tmp_path, tmp_path / "derived")
    assert not (tmp_path / "derived").exists()


def test_incompatible_options_are_named_in_the_error(run_cli, tmp_path, parent_run, copy_masks):
    labels = copy_masks(IMAGE_NAMES[0])
    output_directory = tmp_path / "derived"
    command = ["adapt", "--out", output_directory, "--from", parent_run]
    assert "needs something new" in run_cli(*command)[0]
    assert "give their --encoding" in run_cli(*command, "--labels", labels)[0]
    assert "size cannot change with --from" in run_cli(*command, "--size", 64, "--student", "resnet18")[0]
    assert "--source: with --from, only together" in run_cli(*command, "--source", labels)[0]
    assert "together" in run_cli(*command, "--source-images", labels)[0]
    assert "--labels: only with --from" in run_cli("adapt", "--out", output_directory, "--labels", labels)[0]
    error = run_cli("adapt", "--from", parent_run, "--out", parent_run, "--student", "resnet18")[0]
    assert "is part of the parent run" in error
    assert "only 7 images" in run_cli("select", parent_run, "--budget", 8, "--out", output_directory)[0]
    assert not output_directory.exists()
