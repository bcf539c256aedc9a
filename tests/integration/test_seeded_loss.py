"""A few seeded steps of each kind of training give stored losses. A refactoring must not change them."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.support.constants import TINY_VIT
from tests.support.files import write_toml
from ucda.common.models.serialisation import save_model
from ucda.common.models.student import Architecture
from ucda.demo import synthetic_scenes

TRAINING = {"steps": 4, "batch_size": 2, "crop": [48, 64]}
RECIPES = {
    "paper": {"student": {"backbone": "test_resnet", "pretrained": False, "width": 8}},
    "default": {
        "guide": TINY_VIT | {"strength": 0.02},
        "student": TINY_VIT | {"frozen": True, "width": 8},
        "fusion": {"scales": [], "screen": False},
    },
}
# In float32, the mean loss of steps 1-2 and of steps 3-4. The paper recipe's are those of the release.
EXPECTED_LOSSES = {
    "paper": {
        "refining a": [0.33384, 0.33427],
        "refining b": [0.33609, 0.33605],
        "distilling": [0.34753, 0.34439],
        "learning from labels": [1.89528, 1.21541],
    },
    "default": {
        "refining a": [5.15823, 5.17047],
        "refining b": [5.43557, 5.43219],
        "distilling": [5.45187, 5.38472],
        "learning from labels": [2.12057, 1.43276],
    },
}


def write_inputs(directory, classes):
    rng = np.random.default_rng(0)
    class_ids = np.array([classes.find_ids(name)[0] for name in synthetic_scenes.CLASSES], np.uint8)
    for name in ("frames", "masks"):
        (directory / name).mkdir()
    for index in range(4):
        image, mask = synthetic_scenes.generate_street_scene("daylight", rng)
        image.save(directory / "frames" / f"{index}.png")
    Image.fromarray(class_ids[mask]).save(directory / "masks" / "3.png")
    architecture = Architecture(backbone="test_resnet", pretrained=False, width=8)
    for seed, name in enumerate("ab"):
        model = architecture.create_model(classes, range(len(classes)), None, seed)
        save_model(model, architecture, directory / name)
        write_toml(directory / f"{name}.toml", {"name": name, "model": {"loader": "ucda", "weights": name}})


def read_losses(run_directory):
    losses = {}
    for line in (run_directory / "metrics.jsonl").read_text().splitlines():
        metric = json.loads(line)
        if metric["name"].startswith("loss/"):
            losses.setdefault(metric["name"].removeprefix("loss/"), []).append(metric["value"])
    return losses


@pytest.mark.parametrize("recipe", RECIPES)
def test_seeded_training_gives_the_stored_losses(run_cli, tmp_path, monkeypatch, camvid11, recipe):
    monkeypatch.chdir(tmp_path)
    write_inputs(tmp_path, camvid11)
    shared_settings = {"seed": 3, "checkpoint_steps": 2}
    write_toml(
        tmp_path / "run.toml", shared_settings | RECIPES[recipe] | {"refine": TRAINING, "distil": TRAINING}
    )
    write_toml(tmp_path / "tune.toml", shared_settings | {"tune": TRAINING, "labels": {"ema": 0.5}})
    inputs = f"--images frames --classes camvid11 --source a.toml --source b.toml --recipe {recipe}"
    labels = "--labels masks --encoding camvid11"
    assert run_cli(*f"adapt {inputs} --config run.toml --device cpu-float32 --out run".split())[0] == 0
    assert (
        run_cli(*f"adapt --from run {labels} --config tune.toml --device cpu-float32 --out tuned".split())[0]
        == 0
    )

    losses = read_losses(tmp_path / "run") | read_losses(tmp_path / "tuned")
    assert losses == {
        name: pytest.approx(values, rel=1e-3) for name, values in EXPECTED_LOSSES[recipe].items()
    }
