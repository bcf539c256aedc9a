"""The paths that a GPU takes, on an emulated device. `make gpu` runs them on a real one."""

import pytest
import torch

import ucda
from tests.support.constants import QUICK_SETTINGS, STUDENT_WEIGHTS
from tests.support.default_recipe import DEFAULT_RECIPE_SETTINGS
from tests.support.emulated_gpu import EMULATED_DEVICE, EmulatedGpu
from tests.support.labelled_pilot import create_labelled_pilot
from ucda.common.config import merge_tables
from ucda.common.models import device as device_module
from ucda.common.models.device import Device, run_in_fitting_batches
from ucda.common.models.segmenter import Segmenter
from ucda.common.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("shallow_vit")

SETTINGS = merge_tables(
    DEFAULT_RECIPE_SETTINGS, {"fusion": {"screen": False}, "tune": {"steps": 4, "batch_size": 2}}
)
REALTIME = {"student": {"pretrained": False, "context": "test_vit"}, "distil": {"steps": 2, "batch_size": 2}}


@pytest.fixture(scope="module")
def pilot(tmp_path_factory):
    return create_labelled_pilot(tmp_path_factory.mktemp("device"), ["road", "sky", "person"], ["a", "b"], 30)


@pytest.fixture
def gpu(monkeypatch):
    """Makes "cpu-float32" select the emulated device."""
    monkeypatch.setattr(device_module, "CPU_FLOAT32", Device(EMULATED_DEVICE, bfloat16=False))
    monkeypatch.setattr(Device, "count_free_gpu_bytes", lambda _: 2**20)
    with EmulatedGpu() as mode:
        yield mode


def test_emulation_raises_where_a_gpu_would(gpu):
    tensor = torch.ones(2).to(EMULATED_DEVICE) + 1
    for make_mistake in (tensor.numpy, lambda: tensor + torch.ones(2), lambda: torch.ones(3)[tensor.long()]):
        with pytest.raises((RuntimeError, TypeError), match="device"):
            make_mistake()
    assert tensor.cpu().numpy().tolist() == [2, 2]
    assert gpu.synchronisations == ["cpu"]


def test_every_stage_keeps_to_one_device_and_no_step_synchronises(pilot, gpu, monkeypatch, tmp_path):
    compute_gradients = Trainer._compute_gradients
    step_synchronisations = []

    def record_step(trainer, *arguments):
        gpu.synchronisations.clear()
        loss = compute_gradients(trainer, *arguments)
        assert gpu.holds(loss)
        step_synchronisations.extend(gpu.synchronisations)
        return loss

    monkeypatch.setattr(Trainer, "_compute_gradients", record_step)
    options = {"device": "cpu-float32"}
    validation = {"validation_images": pilot.directory / "images", "validation_labels": pilot.labels}
    pilot.run_adaptation(
        "paper", QUICK_SETTINGS | {"rounds": 1}, **validation, encoding=pilot.encoding, **options
    )
    run = pilot.run_adaptation("default", SETTINGS, **options)
    answers_file = tmp_path / "answers.jsonl"
    oracle = {"oracle_labels": pilot.labels, "encoding": pilot.encoding}
    ucda.review_run(run, output_file=answers_file, question_count=50, **oracle, **options)
    selection = ucda.select_images(run, budget=2, output_directory=tmp_path / "selection", **options)
    derived = ucda.finetune_model(
        run,
        labels=[answers_file, selection.directory / "masks"],
        encoding=pilot.encoding,
        student="realtime",
        settings=REALTIME,
        output_directory=tmp_path / "derived",
        **options,
    )
    ucda.review_run(derived, output_file=answers_file, question_count=20, **oracle, **options)
    ucda.finetune_model(
        derived, labels=answers_file, output_directory=tmp_path / "realtime-taught", **options
    )
    ucda.evaluate_models([run, derived, *pilot.source_files], **pilot.evaluation_options, **options)
    assert step_synchronisations == []


def limit_gpu_memory(monkeypatch, max_training_batch):
    compute_grid_logits = Segmenter.compute_grid_logits

    def compute_within_limit(model, images, *arguments, **options):
        if model.training and len(images) > max_training_batch:
            raise torch.OutOfMemoryError
        return compute_grid_logits(model, images, *arguments, **options)

    monkeypatch.setattr(Segmenter, "compute_grid_logits", compute_within_limit)


def test_training_halves_its_batch_when_memory_runs_out(pilot, monkeypatch, caplog):
    settings = merge_tables(SETTINGS, {"rounds": 0, "distil": {"batch_size": 7}})
    limit_gpu_memory(monkeypatch, 2)
    assert (pilot.run_adaptation("halved", settings).directory / STUDENT_WEIGHTS).exists()
    assert "from 7 to 4" in caplog.text and "from 4 to 2" in caplog.text and "waiting for data" in caplog.text
    limit_gpu_memory(monkeypatch, 0)
    with pytest.raises(ucda.UserError, match=r"batch_size of 1 with crop = \[48, 64\]"):
        pilot.run_adaptation("refused", settings)


def test_inference_halves_its_batch_when_memory_runs_out():
    def negate_two_at_most(batch):
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return [-item for item in batch]

    assert run_in_fitting_batches(negate_two_at_most, range(7)) == [0, -1, -2, -3, -4, -5, -6]


def test_later_commands_reuse_the_features_until_they_are_deleted(pilot, monkeypatch, tmp_path, run_cli):
    run = pilot.run_adaptation("cached", SETTINGS | {"rounds": 0})
    compute_features = Segmenter.compute_features
    batch_sizes = []

    def count_images(model, images, *arguments):
        batch_sizes.append(len(images))
        return compute_features(model, images, *arguments)

    monkeypatch.setattr(Segmenter, "compute_features", count_images)
    cached = ucda.select_images(run, budget=2, output_directory=tmp_path / "cached")
    assert not batch_sizes
    ucda.finetune_model(
        run, labels=cached.directory / "masks", encoding=pilot.encoding, output_directory=tmp_path / "derived"
    )
    assert sum(batch_sizes) == 3  # two mirrored frames, and one crop for the plan
    assert ucda.delete_features(run) == 0  # the derived run holds the same files
    assert "kB" in run_cli("clean", tmp_path / "derived")[2]
    assert not (tmp_path / "derived" / "features").exists()
    assert (
        ucda.select_images(run, budget=2, output_directory=tmp_path / "computed").image_names
        == cached.image_names
    )
