"""First runs with the paper's recipe: their outputs, resuming, settings and input validation."""

import json
import os
import shutil
from collections import Counter
from itertools import chain

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

import ucda
from tests.support.constants import QUICK_SETTINGS, STUDENT_WEIGHTS
from tests.support.files import read_files, write_edited_source, write_toml
from tests.support.protocol import intercept_messages
from ucda.common.config import merge_tables
from ucda.common.data.classes import ClassSet
from ucda.common.errors import UserError
from ucda.common.training.trainer import Trainer
from ucda.server.run.stored_run import StoredRun

UNTAUGHT_CLASSES = ["pole", "traffic sign", "fence", "rider"]


@pytest.fixture
def run_adaptation(tmp_path, images, camvid11, sources):
    """Starts or resumes `tmp_path`/run. The default arguments are those of `finished_run`."""

    def run_with_overrides(overrides=None, source_files=None, image_directory=images, classes=camvid11):
        return ucda.run_adaptation(
            image_directory,
            classes=classes,
            sources=source_files or list(sources.values()),
            output_directory=tmp_path / "run",
            settings=merge_tables(QUICK_SETTINGS, overrides or {}),
        )

    return run_with_overrides


def read_student_weights(run_directory):
    return (run_directory / STUDENT_WEIGHTS).read_bytes()


def test_summary_reports_duration_untaught_classes_and_owners(finished_run):
    summary = json.loads((finished_run / "summary.json").read_text())
    assert summary["seconds"] > 0
    assert summary["untaught_classes"] == UNTAUGHT_CLASSES
    assert list(summary["owners"]) == ["coarse", "smp", "ucda"]
    assert sum(owner["share"] for owner in summary["owners"].values()) == pytest.approx(1, abs=1e-3)
    for owner in summary["owners"].values():
        assert owner["bytes_up"] > 0 and owner["bytes_down"] > 0 and owner["excluded"] is None


def test_owner_retains_the_refined_model_and_no_images(finished_run, sources):
    state_directory = finished_run / "owners" / "smp" / StoredRun.open(finished_run).manifest.id
    assert {path.as_posix() for path in read_files(state_directory)} == {
        "scorecard.json",
        *(f"refined/{name}" for name in ("config.json", "model.safetensors", "source.toml")),
    }
    original = load_file(sources["smp"].parent / "fpn" / "model.safetensors")
    refined = load_file(state_directory / "refined" / "model.safetensors")
    changed_modules = {key.split(".")[0] for key in original if not torch.equal(original[key], refined[key])}
    assert changed_modules == {"encoder", "decoder", "segmentation_head"}
    assert all(torch.equal(original[key], refined[key]) for key in original if "running_" in key)


def test_every_round_predicts_with_the_refined_model(finished_run):
    target_directory = StoredRun.open(finished_run).directory.target
    assert len({target_directory.get_logits_store(revision, "smp")[0] for revision in range(3)}) == 3


def test_images_are_sent_once_and_source_files_are_unchanged(run_adaptation, sources, monkeypatch):
    send_counts = Counter()
    original_files = read_files(sources["smp"].parent)
    intercept_messages(
        monkeypatch, lambda request, *_: send_counts.update(item.image for item in request.put_images.images)
    )
    run_adaptation()
    assert send_counts == dict.fromkeys(range(4), len(sources))
    assert read_files(sources["smp"].parent) == original_files


def test_untaught_classes_are_logged_before_images_are_sent(run_adaptation, caplog):
    run_adaptation({"rounds": 0})
    assert caplog.text.index(", ".join(UNTAUGHT_CLASSES)) < caplog.text.index("Sending images")


@pytest.mark.parametrize(
    "interrupted_event", ["put_images", "predict", "put_supervision", "refine", "close", "distil"]
)
def test_resumed_run_produces_the_same_model_and_repeats_no_checkpoint(
    run_adaptation, finished_run, monkeypatch, interrupted_event
):
    event_counts = Counter()
    checkpoint_counts = Counter()
    save_checkpoint = Trainer.save_checkpoint

    def count_event(event):
        event_counts[event] += 1
        if (event, event_counts[event]) == (interrupted_event, 5 if event == "predict" else 2):
            raise KeyboardInterrupt

    def save_and_count(trainer, path):
        checkpoint_counts[path, trainer.step] += 1
        save_checkpoint(trainer, path)
        count_event("distil" if path.name == "student.pt" else "checkpoint")

    intercept_messages(monkeypatch, lambda request, *_: count_event(request.WhichOneof("body")))
    monkeypatch.setattr(Trainer, "save_checkpoint", save_and_count)
    with pytest.raises(KeyboardInterrupt):
        run_adaptation()
    assert read_student_weights(run_adaptation().directory) == read_student_weights(finished_run)
    assert set(checkpoint_counts.values()) == {1}


def test_resuming_a_finished_run_changes_no_file(run_adaptation, finished_run, sources, tmp_path):
    shutil.copytree(finished_run, tmp_path / "run")
    run_adaptation(source_files=list(reversed(sources.values())))
    assert read_files(tmp_path / "run") == read_files(finished_run)


def test_resume_rejects_and_lists_changed_inputs(run_adaptation, finished_run, images, sources, tmp_path):
    shutil.copytree(finished_run, tmp_path / "run")
    changed_images = shutil.copytree(images, tmp_path / "changed")
    shutil.copy(changed_images / "día 1/a.png", changed_images / "a.png")
    (changed_images / "b.JPG").unlink()
    bgr_source = write_edited_source(
        sources["smp"], tmp_path / "s.toml", {"preprocessing": {"channels": "BGR"}}
    )
    with pytest.raises(UserError, match=r"seed was 0, now 1; fusion.threshold was 0.8, now 0.5"):
        run_adaptation({"seed": 1, "fusion": {"threshold": 0.5}})
    with pytest.raises(UserError, match=r"image a.png has changed; image b.JPG is gone"):
        run_adaptation(image_directory=changed_images)
    with pytest.raises(UserError, match="source smp has changed; source ucda is gone"):
        run_adaptation(source_files=[bgr_source, sources["coarse"]])
    assert read_files(tmp_path / "run") == read_files(finished_run)


def test_locked_run_directory_is_rejected(run_adaptation, finished_run, tmp_path):
    shutil.copytree(finished_run, tmp_path / "run")
    with FileLock(tmp_path / "run" / ".ucda-run.lock"), pytest.raises(UserError, match="another ucda"):
        run_adaptation()


@pytest.fixture(scope="module")
def train_small_student(tmp_path_factory, adapt_images, sources):
    """Returns the student's weights after one round with three small sources."""
    bgr_source = write_edited_source(
        sources["smp"],
        tmp_path_factory.mktemp("bgr") / "bgr.toml",
        {"name": "bgr", "preprocessing": {"channels": "BGR"}, "policy": {"refine": False}},
    )

    def train_student(overrides):
        run = adapt_images(
            sources=[sources["smp"], sources["ucda"], bgr_source],
            output_directory=tmp_path_factory.mktemp("small") / "run",
            settings=merge_tables(QUICK_SETTINGS | {"rounds": 1}, overrides),
        )
        return read_student_weights(run.directory)

    return train_student


@pytest.fixture(scope="module")
def small_student_weights(train_small_student):
    weights = train_small_student({})
    assert train_small_student({}) == weights
    return weights


@pytest.mark.parametrize(
    "overrides",
    [
        {"seed": 1},
        {"size": 64},
        {"rounds": 0},
        {"loss": {"positive": 0}},
        {"loss": {"negative": 0}},
        {"fusion": {"threshold": 0}},
        {"fusion": {"rule": "vote"}},
        {"fusion": {"prototypes": "consensus"}},
        {"fusion": {"views": [{}, {"flip": True, "scale": 1.5}]}},
        {"refine": {"batch_size": 1}, "distil": {"batch_size": 1}},
    ],
    ids=str,
)
def test_setting_changes_the_student_weights(train_small_student, small_student_weights, overrides):
    assert train_small_student(overrides) != small_student_weights


@pytest.mark.parametrize("weight", [0, 0.8])
def test_confident_cells_contribute_only_cross_entropy(run_adaptation, weight):
    run = run_adaptation({"rounds": 0, "fusion": {"threshold": 0}, "loss": {"cross_entropy": weight}})
    assert (run.summary.stages["distil"].last_loss > 0) == (weight > 0)


def test_disabled_student_skips_distillation_and_retains_the_teachers(run_adaptation):
    run = run_adaptation({"rounds": 1, "student": {"enabled": False}})
    assert "distil" not in run.summary.stages
    assert len(list(run.directory.glob("owners/*/*/refined/source.toml"))) == 3


def test_student_as_source_declares_only_its_taught_classes(run_adaptation, finished_run, tmp_path):
    table = {"name": "student", "model": {"loader": "ucda", "weights": str(finished_run / "model")}}
    run = run_adaptation({"rounds": 0}, [write_toml(tmp_path / "s.toml", table)])
    assert run.summary.untaught_classes == UNTAUGHT_CLASSES


def test_single_source_provides_all_pseudo_labels(run_adaptation, sources):
    assert run_adaptation(source_files=[sources["smp"]]).summary.owners["smp"].share == 1


def test_frozen_teacher_predicts_once_and_never_refines(run_adaptation, sources, tmp_path):
    frozen_source = write_edited_source(sources["ucda"], tmp_path / "s.toml", {"policy": {"refine": False}})
    run = run_adaptation(source_files=[frozen_source, sources["smp"]])
    assert set(run.summary.owners["ucda"].traffic) == {"describe", "put_images", "predict", "close"}
    assert [path.parent.name for path in run.directory.glob("logits/*/ucda")] == ["0"]


def test_resolved_settings_file_reproduces_the_model(run_cli, finished_run, images, sources, tmp_path):
    arguments = [argument for source in sources.values() for argument in ("--source", source)]
    arguments += ["--images", images, "--classes", "camvid11", "--config", finished_run / "settings.toml"]
    assert run_cli("adapt", "--out", tmp_path / "run", *arguments)[:2] == (0, "")
    assert read_student_weights(tmp_path / "run") == read_student_weights(finished_run)


@pytest.mark.parametrize(
    ("option", "value", "expected_message"),
    [
        ("--images", "missing", "missing: no such directory"),
        ("--images", "empty", "empty: contains no images"),
        ("--images", "corrupt", "z.jpg: empty, or not an image"),
        ("--classes", "camvid1", "Did you mean 'camvid11'"),
        ("--classes", "two.toml", "class 'building' matches no target class"),
        ("--config", "typo.toml", "typo.toml: fusion: unknown key 'treshold'. Did you mean 'threshold'"),
        ("--student", "resnet81", "not a timm model. Did you mean 'resnet"),
        ("--recipe", "best", "'default' or 'paper'"),
        ("--source", "missing.toml", "missing.toml: cannot read"),
        ("--size", "16", "under 16 pixels"),
        ("--out", "corrupt", "already holds something that is not a run"),
        ("--out", "two.toml", "already holds something that is not a run"),
    ],
)
def test_invalid_option_is_reported_and_changes_no_file(
    run_cli, images, sources, tmp_path, monkeypatch, option, value, expected_message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (shutil.copytree(images, tmp_path / "corrupt") / "z.jpg").write_text("not an image")
    write_toml(tmp_path / "two.toml", {"classes": ["sky", "road"]})
    write_toml(tmp_path / "typo.toml", {"fusion": {"treshold": 0.5}})
    options = {"--out": "run", "--images": images, "--classes": "camvid11", "--source": sources["smp"]}
    options |= {"--config": write_toml(tmp_path / "quick.toml", QUICK_SETTINGS), option: value}
    original_files = read_files(tmp_path)
    assert expected_message in run_cli("adapt", *chain.from_iterable(options.items()))[0]
    assert read_files(tmp_path) == original_files
    assert not (tmp_path / "run").exists()


def test_run_killed_before_its_manifest_is_restarted(run_adaptation, finished_run, tmp_path):
    (tmp_path / "run" / "images").mkdir(parents=True)
    for name in (".ucda-run.lock", "images/000000.bin", "images/.000001.bin.partial"):
        (tmp_path / "run" / name).touch()
    assert read_student_weights(run_adaptation().directory) == read_student_weights(finished_run)


def test_user_images_in_the_output_directory_are_not_deleted(run_adaptation, images, tmp_path):
    user_images = shutil.copytree(images, tmp_path / "run" / "images")
    (tmp_path / "run" / ".ucda-run.lock").touch()
    with pytest.raises(UserError, match="not a run"):
        run_adaptation(image_directory=user_images)
    assert read_files(user_images) == read_files(images)


def test_single_image_with_a_non_utf8_name_is_accepted(run_adaptation, images, tmp_path):
    (tmp_path / "single").mkdir()
    shutil.copy(images / "a.png", tmp_path / "single" / os.fsdecode(b"stra\xdfe.png"))
    assert run_adaptation({"rounds": 1}, image_directory=tmp_path / "single").summary.images == 1


def test_duplicate_source_names_are_rejected(run_adaptation, sources):
    with pytest.raises(UserError, match="name 'smp' is taken"):
        run_adaptation(source_files=[sources["smp"], sources["smp"]])


def test_owners_abstain_on_left_out_classes(run_adaptation, sources):
    classes = ClassSet(classes=["sky", "road"], left_out=["car"])
    run = run_adaptation({"rounds": 0}, [sources["ucda"]], classes=classes)
    assert run.summary.owners["ucda"].share == 1
