"""Runs that continue a finished one on new frames."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import ucda
from tests.support.constants import STUDENT_WEIGHTS, TINY_VIT
from tests.support.files import read_files, write_edited_source
from tests.support.interruption import interrupt_after_each_checkpoint
from tests.support.protocol import intercept_messages
from ucda.common.models.provenance import Provenance
from ucda.common.models.serialisation import load_model, read_architecture
from ucda.demo.synthetic_scenes import generate_street_scene
from ucda.server.run.stored_run import StoredRun, get_final_supervision

SETTINGS = {
    "rounds": 0,
    "checkpoint_steps": 2,
    "guide": TINY_VIT | {"passes": 0, "stability": False},
    "fusion": {"scales": [1.4], "screen": False},
    "student": TINY_VIT | {"frozen": True, "width": 8},
    "distil": {"steps": 4, "batch_size": 2, "crop": [32, 48]},
    "tune": {"steps": 2, "batch_size": 1, "crop": [32, 48]},
}
FRAME_COUNT = 6


def write_frames(directory, seed):
    """Every seed gives other frames under the same names."""
    directory.mkdir(parents=True)
    rng = np.random.default_rng(seed)
    for index in range(FRAME_COUNT):
        generate_street_scene("daylight", rng)[0].resize((96, 64)).save(directory / f"{index}.png")
    return directory


@pytest.fixture(scope="module")
def first_run(tmp_path_factory, sources):
    directory = tmp_path_factory.mktemp("first")
    return ucda.run_adaptation(
        write_frames(directory / "frames", 0),
        classes="camvid11",
        sources=write_edited_source(sources["smp"], directory / "smp.toml", {"licence": "CC-BY-4.0"}),
        output_directory=directory / "run",
        settings=SETTINGS,
    )


@pytest.fixture
def continue_run(tmp_path, sources):
    """Continues a run on the frames of `seed`, in `tmp_path`/run-`seed` unless `name` is given."""

    def continue_on_frames(previous_run, seed=1, name=None, **options):
        frames = tmp_path / f"frames-{seed}"
        return ucda.run_adaptation(
            frames if frames.exists() else write_frames(frames, seed),
            previous_run=previous_run,
            output_directory=tmp_path / (name or f"run-{seed}"),
            **{"sources": sources["smp"]} | options,
        )

    return continue_on_frames


def test_only_new_frames_are_sent_from_a_directory_that_grew(
    run_cli, first_run, sources, tmp_path, monkeypatch
):
    write_frames(tmp_path / "frames" / "february", 1)
    shutil.copytree(first_run.directory.parent / "frames", tmp_path / "frames" / "january")
    files_before = read_files(first_run.directory)
    requests = []
    intercept_messages(monkeypatch, lambda request, *_: requests.append(request))
    arguments = ["--images", tmp_path / "frames", "--source", sources["smp"], "--out", tmp_path / "run"]
    exit_code, _, stderr = run_cli("adapt", "--from", first_run.directory, *arguments)
    assert not exit_code and "6 of 12 files were in an earlier run" in stderr
    sent_images = {item.data for request in requests for item in request.put_images.images}
    assert len(sent_images) == FRAME_COUNT
    assert not sent_images & set(read_files(first_run.directory / "images").values())
    trial_scales = {view.scale for request in requests for view in request.predict.views}
    assert len(trial_scales) == 1
    assert read_files(first_run.directory) == files_before
    summary = ucda.load_run(tmp_path / "run").summary
    assert (summary.images, summary.held_back, summary.spare) == (FRAME_COUNT, 0, 0)
    assert summary.continues == StoredRun.open(first_run.directory).manifest.id
    assert "already finished" in run_cli("adapt", "--from", first_run.directory, *arguments)[2]
    assert "it continues another run" in run_cli("adapt", "--classes", "camvid11", *arguments)[0]


def test_student_starts_from_the_previous_one(first_run, continue_run):
    run = continue_run(first_run, settings={"seed": 5, "distil": {"head_lr": 1e-9}})
    before, after = (dict(load_model(each.model_directory).named_parameters()) for each in (first_run, run))
    torch.testing.assert_close(after, before, atol=1e-6, rtol=0)


def test_replay_covers_every_earlier_run_with_its_own_pseudo_labels(first_run, continue_run):
    second_run = continue_run(first_run, settings={"max_images": 4})
    third_run = continue_run(second_run, 2)
    first, second, third = (StoredRun.open(run.directory) for run in (first_run, second_run, third_run))
    earlier_pairs = {
        (stored.target.images[image_id], get_final_supervision(stored, run.summary)[image_id])
        for stored, run in ((first, first_run), (second, second_run))
        for image_id in stored.target.ids
    }
    replayed_ids = third.manifest.supervised_ids[4:]
    assert {third.manifest.images[image_id].run for image_id in replayed_ids} == {
        first.manifest.id,
        second.manifest.id,
    }
    supervision = get_final_supervision(third, third_run.summary)
    assert {
        (third.target.images[image_id], supervision[image_id]) for image_id in replayed_ids
    } <= earlier_pairs
    assert len(set(read_files(third.target.images.directory).values())) == FRAME_COUNT + 2
    provenance = Provenance.load(third_run.model_directory)
    assert provenance.parent_run_ids == [second.manifest.id, first.manifest.id]
    assert provenance.image_count == FRAME_COUNT + 4 + 4
    with pytest.raises(ucda.UserError, match="has no file that is new"):
        continue_run(third_run, 0)


def test_classes_and_licence_of_an_owner_that_left_are_kept(first_run, continue_run, sources):
    run = continue_run(first_run, sources=sources["ucda"])
    assert run.summary.untaught_classes == first_run.summary.untaught_classes
    assert (
        load_model(run.model_directory).net.unused_outputs
        == load_model(first_run.model_directory).net.unused_outputs
    )
    owners = Provenance.load(run.model_directory).owners
    assert [(owner.name, owner.licence) for owner in owners] == [("ucda", None), ("smp", "CC-BY-4.0")]


@pytest.mark.parametrize("student", [None, "realtime"])
def test_labels_carry_over(first_run, continue_run, tmp_path, student):
    (tmp_path / "masks").mkdir()
    Image.new("L", (96, 64), 7).save(tmp_path / "masks" / "0.png")
    options = {"labels": tmp_path / "masks", "encoding": "camvid11"}
    teacher = {key: SETTINGS[key] for key in ("student", "distil")}
    settings = {
        "student": {"pretrained": False, "context": "test_vit", "width": 8},
        "distil": {"steps": 2, "batch_size": 2},
    }
    labelled_run = ucda.finetune_model(
        first_run,
        output_directory=tmp_path / "labelled",
        student=student,
        settings=student and settings,
        **options,
    )
    run = continue_run(labelled_run, settings=student and {"teacher": teacher})
    assert read_architecture(run.model_directory) == read_architecture(labelled_run.model_directory)
    assert "learn" in run.summary.stages and "fence" not in run.summary.untaught_classes
    (earlier_name,) = run.summary.labelled
    assert earlier_name.endswith("/0.png")
    derived_run = ucda.finetune_model(run, output_directory=tmp_path / "derived", **options)
    assert derived_run.summary.labelled == ["0.png", earlier_name]


def test_interrupted_run_resumes_to_the_same_weights(first_run, continue_run, monkeypatch):
    expected_weights = (continue_run(first_run).directory / STUDENT_WEIGHTS).read_bytes()
    interrupt_after_each_checkpoint(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        continue_run(first_run, name="interrupted")
    monkeypatch.undo()
    run = continue_run(first_run, name="interrupted")
    assert (run.directory / STUDENT_WEIGHTS).read_bytes() == expected_weights


@pytest.mark.parametrize(
    ("options", "message"),
    [({"student": "resnet18"}, "keeps its architecture"), ({"classes": "cityscapes19"}, "has other classes")],
)
def test_changed_model_is_refused(first_run, continue_run, tmp_path, options, message):
    with pytest.raises(ucda.UserError, match=message):
        continue_run(first_run, **options)
    assert not (tmp_path / "run-1").exists()
