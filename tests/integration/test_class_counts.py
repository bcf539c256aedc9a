"""Runs with very few and very many classes."""

import pytest
import torch

import ucda
from tests.support.constants import QUICK_SETTINGS, TINY_VIT
from tests.support.files import write_toml
from ucda.common.data.classes import ClassSet
from ucda.common.models.serialisation import save_model
from ucda.common.models.student import Architecture


@pytest.mark.parametrize("class_count", [2, 150])
def test_default_recipe_supports_any_class_count(tmp_path, images, class_count):
    classes = ClassSet(classes=[f"class {index}" for index in range(class_count)])
    architecture = Architecture(backbone="test_resnet", pretrained=False, width=8)
    save_model(architecture.create_model(classes, range(class_count), None), architecture, tmp_path / "model")
    source_table = {"name": "s", "model": {"loader": "ucda", "weights": "model"}}
    overrides = {"recipe": "default", "rounds": 1, "guide": TINY_VIT, "student": TINY_VIT | {"frozen": True}}
    run = ucda.run_adaptation(
        images,
        classes=classes,
        sources=write_toml(tmp_path / "source.toml", source_table),
        output_directory=tmp_path / "run",
        settings=QUICK_SETTINGS | overrides,
    )
    class_frequencies = run.summary.health.pixels
    assert len(class_frequencies) == class_count
    assert sum(class_frequencies.values()) == pytest.approx(1, 0.01)
    assert ucda.load_model(run).model(torch.zeros(1, 3, 32, 32)).shape[1] == class_count
