"""The examples in docs/api.md, run in a new process on a smaller version of the demo's directory."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ucda
from tests.support.constants import QUICK_SETTINGS, STUDENT_WEIGHTS
from tests.support.files import write_toml
from ucda.common.data.classes import ClassSet
from ucda.common.models.serialisation import save_model
from ucda.common.models.student import Architecture
from ucda.demo import synthetic_scenes

CHECKOUT = Path(__file__).parents[2]
API_PAGE = CHECKOUT / "docs" / "api.md"


def write_demo_directory(directory):
    rng = np.random.default_rng(0)
    for name in ("target", "test/images", "test/labels", "sources"):
        (directory / name).mkdir(parents=True)
    for index in range(3):
        image, mask = synthetic_scenes.generate_street_scene("daylight", rng)
        image.save(directory / "target" / f"{index:03d}.png")
    image.save(directory / "test/images/000.png")
    Image.fromarray(mask).save(directory / "test/labels/000.png")
    classes = ClassSet(classes=synthetic_scenes.CLASSES)
    write_toml(directory / "classes.toml", {"classes": classes.classes})
    write_toml(directory / "settings.toml", QUICK_SETTINGS | {"rounds": 1, "checkpoint_steps": 6})
    architecture = Architecture(backbone="test_resnet", pretrained=False, width=8)
    for seed, name in enumerate(["daylight", "dusk"]):
        model = architecture.create_model(classes, range(len(classes)), None, seed)
        save_model(model, architecture, directory / "sources" / name)
        table = {"name": name, "model": {"loader": "ucda", "weights": name}}
        write_toml(directory / "sources" / f"{name}.toml", table)


@pytest.fixture(scope="module")
def api_session(tmp_path_factory):
    directory = tmp_path_factory.mktemp("api")
    write_demo_directory(directory)
    command = [sys.executable, "-P", CHECKOUT / "tests/support/api_session.py", API_PAGE]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr
    return directory, json.loads(result.stdout), result.stderr


def test_examples_run_and_log_their_progress(api_session):
    directory, session, stderr = api_session
    assert session["has_parent"] == [False, True, True]
    assert "(96, 160) uint8" in session["stdout"]
    assert "target: not a run directory. Check the path." in session["stdout"]
    assert (directory / "model.onnx").is_file()
    assert "INFO:ucda.progress:Distilling: 6/6" in stderr
    assert all(re.match("(INFO|WARNING):ucda[.:]", line) for line in stderr.splitlines()), stderr


def test_calls_leave_the_process_state_unchanged(api_session):
    _, session, _ = api_session
    assert session["changed_state"] == []


def test_second_run_in_one_process_gives_the_same_weights(api_session):
    directory, _, _ = api_session
    first_weights, second_weights = (directory / name / STUDENT_WEIGHTS for name in ("first-run", "run-api"))
    assert first_weights.read_bytes() == second_weights.read_bytes()


@pytest.mark.parametrize("name", ucda.__all__)
def test_public_name_resolves_and_is_documented(name):
    assert getattr(ucda, name).__name__ == name
    assert re.search(rf"[`.]{name}\b", API_PAGE.read_text())
