"""A run's identity covers every input that determines its result, and excludes the paths of its files."""

import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import ucda
from tests.support.constants import QUICK_SETTINGS, STUDENT_WEIGHTS, TINY_VIT
from tests.support.files import read_files, write_toml
from ucda.common.config import merge_tables
from ucda.common.training.trainer import Trainer

NETWORK_CODE = """
import json
from pathlib import Path
from torch import nn
from helpers.colour import convert

class Network(nn.Conv2d):
    def forward(self, images):
        return self.gain * super().forward(convert(images))

def build():
    network = Network(3, 2, 4, 4)
    nn.init.dirac_(network.weight)
    nn.init.zeros_(network.bias)
    network.gain = json.loads(Path(__file__).with_name("options.json").read_text())["gain"]
    return network
"""
LOCAL_VIT = TINY_VIT | {"weights": "vit.safetensors"}
SETTINGS = QUICK_SETTINGS | {"rounds": 0, "guide": LOCAL_VIT | {"enabled": True, "passes": 0}}
SHORT_TRAINING = {"steps": 4, "crop": [32, 32]}
ADAPT_COMMAND = (
    "adapt --images frames --classes camvid11 --source source.toml --config settings.toml --out run"
)
LABEL_OPTIONS = "--labels masks --encoding camvid11"


def write_vit_weights(path, seed):
    torch.manual_seed(seed)
    save_file(timm.create_model("test_vit").state_dict(), path)


@pytest.fixture
def project(tmp_path, images, monkeypatch):
    """The working directory, with frames, a mask, a Python source, guide weights and settings."""
    directory = tmp_path / "project"
    shutil.copytree(images, directory / "frames")
    for name in ("helpers", "masks"):
        (directory / name).mkdir()
    monkeypatch.chdir(directory)
    Path("network.py").write_text(NETWORK_CODE)
    Path("helpers/colour.py").write_text("def convert(images):\n    return images[:, [2, 1, 0]]\n")
    Path("options.json").write_text('{"gain": 1}')
    model = {"loader": "python", "function": "network:build", "classes": ["sky", "road"]}
    write_toml(Path("source.toml"), {"name": "own", "model": model})
    write_vit_weights("vit.safetensors", 0)
    write_toml(Path("settings.toml"), SETTINGS)
    Image.new("L", (96, 64), 3).save("masks/b.png")
    return directory


@pytest.fixture
def run_command(run_cli):
    """Returns the exit code or the error's text. `config` is written to a file and passed as --config."""

    def run_with_config(command, config=None):
        options = [] if config is None else ["--config", write_toml(Path("config.toml"), config)]
        return run_cli(*command.split(), *options)[0]

    return run_with_config


@pytest.fixture
def interrupt_command(run_command, monkeypatch):
    """Runs a command, and interrupts it at its first checkpoint."""

    def run_until_checkpoint(command, config=None):
        def raise_interrupt(*_):
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(Trainer, "save_checkpoint", raise_interrupt)
            assert run_command(command, config) == 130

    return run_until_checkpoint


@pytest.mark.parametrize(
    ("name", "old_text", "new_text"),
    [
        ("helpers/colour.py", "2, 1, 0", "0, 1, 2"),
        ("network.py", "self.gain *", "self.gain +"),
        ("options.json", "1", "2"),
    ],
)
def test_resume_rejects_a_python_source_whose_files_changed(
    project, interrupt_command, run_command, name, old_text, new_text
):
    interrupt_command(ADAPT_COMMAND)
    original_text = Path(name).read_text()
    Path(name).write_text(original_text.replace(old_text, new_text))
    assert "source own has changed" in run_command(ADAPT_COMMAND)
    Path(name).write_text(original_text)
    Path("unrelated.py").write_text("")
    assert run_command(ADAPT_COMMAND) == 0


def test_resume_rejects_a_model_directory_whose_preprocessing_changed(
    project, sources, interrupt_command, run_command
):
    shutil.copytree(sources["ucda"].with_name("own"), "own")
    shutil.copy(sources["ucda"], "source.toml")
    interrupt_command(ADAPT_COMMAND)
    Path("own/config.json").write_text(Path("own/config.json").read_text().replace('"RGB"', '"BGR"'))
    assert "source ucda has changed" in run_command(ADAPT_COMMAND)


def test_resume_rejects_an_onnx_source_whose_external_weights_changed(
    project, interrupt_command, run_command
):
    torch.onnx.export(
        torch.nn.Conv2d(3, 2, 16).eval(), (torch.zeros(1, 3, 32, 32),), "own.onnx", verbose=False
    )
    model = {"loader": "onnx", "weights": "own.onnx", "classes": ["sky", "road"]}
    write_toml(Path("source.toml"), {"name": "own", "model": model})
    interrupt_command(ADAPT_COMMAND)
    Path("own.onnx.data").write_bytes(bytes(4) + Path("own.onnx.data").read_bytes()[4:])
    assert "source own has changed" in run_command(ADAPT_COMMAND)


def test_resume_rejects_replaced_backbone_weights(project, interrupt_command, run_command):
    interrupt_command(ADAPT_COMMAND)
    write_vit_weights("vit.safetensors", 1)
    assert "vit.safetensors) has changed" in run_command(ADAPT_COMMAND)


def test_moved_project_supports_resume_finetuning_and_selection(
    project, interrupt_command, run_command, monkeypatch
):
    interrupt_command(ADAPT_COMMAND)
    monkeypatch.chdir(project.rename(project.with_name("moved")))
    assert run_command(ADAPT_COMMAND) == 0
    assert run_command(f"adapt --from run {LABEL_OPTIONS} --out tuned", {"tune": SHORT_TRAINING}) == 0
    monkeypatch.chdir(project.with_name("moved").rename(project.with_name("moved-again")))
    for name in ("run", "tuned"):
        assert run_command(f"select {name} --budget 1 --out selection-{name}") == 0
    Path("vit.safetensors").unlink()
    assert "moved/vit.safetensors, is missing" in run_command("select run --budget 1 --out third")


def test_second_frozen_backbone_does_not_read_the_features_of_the_first(project, run_command):
    first_student = TINY_VIT | {"frozen": True, "width": 8, "weights": "first.safetensors"}
    write_vit_weights("first.safetensors", 1)
    write_toml(Path("settings.toml"), SETTINGS | {"student": first_student})
    assert run_command(ADAPT_COMMAND) == 0
    # The channel counts differ, so reading the first backbone's features would raise a shape error.
    second_student = {"backbone": "test_vit3", "pretrained": False, "frozen": True, "width": 8}
    config = {"student": second_student, "distil": QUICK_SETTINGS["distil"]}
    assert run_command("adapt --from run --out second", config) == 0


def test_derived_run_inherits_overrides_except_distil_for_another_student(project, run_command):
    overrides = {
        "seed": 7,
        "balance": 0.5,
        "loss": {"negative": 0.3},
        "labels": {"dropout": 0.1},
        "tune": SHORT_TRAINING,
    }
    write_toml(Path("settings.toml"), merge_tables(SETTINGS, overrides | {"distil": {"head_lr": 0.5}}))
    assert run_command(ADAPT_COMMAND) == 0
    assert run_command(f"adapt --from run {LABEL_OPTIONS} --out tuned", {"tune": {"steps": 20}}) == 0
    assert run_command("adapt --from tuned --student test_resnet --out same") == 0
    other_config = {
        "student": {"backbone": "test_efficientnet", "pretrained": False},
        "distil": QUICK_SETTINGS["distil"],
    }
    assert run_command("adapt --from tuned --out other", other_config) == 0
    for name in ("tuned", "same", "other"):
        settings = ucda.load_run(name).settings
        assert (settings.seed, settings.balance, settings.loss.negative) == (7, 0.5, 0.3)
        assert (settings.labels.dropout, settings.labels.ema, settings.tune.crop) == (0.1, 0.75, (32, 32))
        assert (settings.distil.head_lr == 0.5) == (name != "other")


@pytest.mark.parametrize("student_option", ["", "--student test_resnet"])
def test_settings_file_reproduces_a_derived_run(project, run_command, student_option):
    assert run_command(ADAPT_COMMAND) == 0
    assert (
        run_command(
            f"adapt --from run {LABEL_OPTIONS} {student_option} --out first", {"tune": SHORT_TRAINING}
        )
        == 0
    )
    assert run_command(f"adapt --from run {LABEL_OPTIONS} --config first/settings.toml --out second") == 0
    assert Path("second", STUDENT_WEIGHTS).read_bytes() == Path("first", STUDENT_WEIGHTS).read_bytes()
    error_text = run_command(f"adapt --from run {LABEL_OPTIONS} --out third", {"rounds": 3})
    assert "rounds cannot change with --from" in error_text


@pytest.mark.parametrize("is_symlink", [False, True])
def test_output_directory_with_only_an_images_entry_is_rejected(project, run_command, is_symlink):
    Path("run").mkdir()
    if is_symlink:
        Path("run/images").symlink_to(project / "frames")
    else:
        Path("run/images").mkdir()
        Path("run/images/000042.bin").write_text("user data")
    original_files = read_files(project)
    assert "not a run" in run_command(f"{ADAPT_COMMAND} --dry-run")
    assert read_files(project) == original_files


def test_training_resume_rejects_replaced_weights(project, interrupt_command, run_command):
    for path in list(Path("frames").rglob("*.png")):
        path.unlink()
    Image.linear_gradient("L").point(lambda value: value // 128).resize((96, 64), 0).save("masks/b.png")
    command = f"train --images frames {LABEL_OPTIONS} --classes camvid11 --out trained"
    config = {"model": LOCAL_VIT, "training": SHORT_TRAINING}
    interrupt_command(command, config)
    assert not Path("trained/.ucda-training").stat().st_mode & 0o077
    write_vit_weights("vit.safetensors", 1)
    assert "holds a training with other settings" in run_command(command, config)
