"""Prints the GPU's times beside plain PyTorch. They are reported, and no test asserts a time."""

import pytest

from benchmarks.default_recipe import compare_with_plain_script
from benchmarks.footage import CLASSES, write_frames
from benchmarks.speed import FRAME_SIZE, measure_training
from tests.support.files import write_toml
from ucda.common.models.device import select_device
from ucda.common.models.serialisation import load_model, save_model
from ucda.common.models.student import Architecture

BACKBONES = ["vit_base_patch14_dinov2.lvd142m", "segformer-b5", "deeplabv2-resnet101"]


@pytest.mark.parametrize("backbone", BACKBONES)
def test_large_backbone_trains_on_whole_frames(backbone, tmp_path_factory):
    directory = tmp_path_factory.getbasetemp() / "training"
    directory.mkdir(exist_ok=True)
    trainer = measure_training(directory, backbone, 10, 1, select_device(), autocast_modes=[True])
    assert (trainer.step, trainer.mean_loss < 20) == (20, True)


def test_default_recipe_beside_the_plain_script(tmp_path):
    """No weights are downloaded, so every network is random. That changes the results, and not the times."""
    write_frames(tmp_path / "frames", 100, FRAME_SIZE)
    architecture = Architecture(backbone="resnet50", pretrained=False)
    source_files = []
    for index in range(3):
        save_model(
            architecture.create_model(CLASSES, range(len(CLASSES)), None, index),
            architecture,
            tmp_path / str(index),
        )
        table = {"name": str(index), "model": {"loader": "ucda", "weights": str(index)}}
        source_files.append(write_toml(tmp_path / f"{index}.toml", table))
    vit = {"backbone": "vit_small_patch14_dinov2.lvd142m", "pretrained": False}
    settings = {
        "guide": vit,
        "student": vit | {"frozen": True},
        "fusion": {"screen": False},
        "near_duplicate": 0,
    }
    options = ["--images", tmp_path / "frames", "--classes", "cityscapes19"]
    options += ["--config", write_toml(tmp_path / "settings.toml", settings)]
    _, model_directories = compare_with_plain_script(
        tmp_path, options, source_files, select_device(), ["autocast"]
    )
    assert all(
        weight.isfinite().all() for path in model_directories for weight in load_model(path).parameters()
    )
