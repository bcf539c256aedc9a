import logging
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from hypothesis import settings

import ucda
from tests.support.constants import COARSE_CLASSES, QUICK_SETTINGS, SMP_CLASSES
from tests.support.files import write_edited_source, write_toml
from ucda.cli.main import main
from ucda.common.data.classes import ClassSet, load_classes
from ucda.common.data.images import encode_image, read_image
from ucda.common.models.serialisation import save_model
from ucda.common.models.student import Architecture
from ucda.demo.synthetic_scenes import generate_street_scene

TESTS_DIRECTORY = Path(__file__).parent
COARSE_CLASS_MAP = {"ground": ["road", "sidewalk"], "bonnet": "ignore"}

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark each test with the name of its directory, before `-m` selects among them."""
    for item in items:
        directory_names = item.path.relative_to(TESTS_DIRECTORY).parts[:-1]
        for marker in {"unit", "integration", "e2e", "faults", "gpu"}.intersection(directory_names):
            item.add_marker(marker)


@pytest.fixture(scope="session", autouse=True)
def skip_fsync():
    """No test cuts the power, and syncing thousands of small files takes a quarter of a test run's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.fixture(scope="module")
def shallow_vit():
    """Halves the depth of timm's test_vit, for tests whose time grows with the operation count."""
    create_model = timm.create_model

    def create_shallow_model(name, **options):
        return create_model(name, **options, **({"depth": 3} if name == "test_vit" else {}))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timm, "create_model", create_shallow_model)
        yield


@pytest.fixture
def caplog(caplog):
    """Captures ucda's messages from INFO upwards, except under `run_cli`, which prints them."""
    caplog.set_level(logging.INFO, "ucda")
    return caplog


@pytest.fixture(scope="session")
def streets():
    directory = TESTS_DIRECTORY.parents[1] / "shared" / "streets"
    if not directory.is_dir():
        pytest.skip("the street-scene data is not beside this checkout")
    return directory


@pytest.fixture(scope="session")
def camvid11():
    return load_classes("camvid11")


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """A directory of four nested images, with a repeated file name and mixed, odd sizes."""
    directory = tmp_path_factory.mktemp("images")
    rng = np.random.default_rng(0)
    sizes = {"a.png": (96, 64), "b.JPG": (96, 64), "día 1/a.png": (90, 61), "día 1/tall.png": (41, 70)}
    for name, size in sizes.items():
        (directory / name).parent.mkdir(exist_ok=True)
        generate_street_scene("daylight", rng)[0].resize(size).save(directory / name)
    return directory


def write_source_file(directory, name, model_table, **tables):
    return write_toml(directory / f"{name}.toml", {"name": name, "model": model_table, **tables})


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """Name → the source file of a tiny, random model. Their classes are finer, fewer and coarser."""
    import segmentation_models_pytorch as smp

    directory = tmp_path_factory.mktemp("private-owner-files")
    torch.manual_seed(0)
    widths = {"decoder_pyramid_channels": 32, "decoder_segmentation_channels": 32}
    fpn = smp.FPN("tu-test_resnet", encoder_weights=None, classes=len(SMP_CLASSES), **widths)
    fpn.save_pretrained(directory / "fpn")
    architecture = Architecture(backbone="test_resnet", pretrained=False, width=8)
    for seed, (name, names) in enumerate({"own": ["sky", "road", "car"], "coarse": COARSE_CLASSES}.items()):
        model = architecture.create_model(ClassSet(classes=names), range(len(names)), None, seed)
        save_model(model, architecture, directory / name)
    paths = [
        write_source_file(directory, "smp", {"loader": "smp", "weights": "fpn", "classes": SMP_CLASSES}),
        write_source_file(directory, "ucda", {"loader": "ucda", "weights": "own"}),
        write_source_file(
            directory, "coarse", {"loader": "ucda", "weights": "coarse"}, class_map=COARSE_CLASS_MAP
        ),
    ]
    return {path.stem: path for path in paths}


@pytest.fixture(scope="session")
def loader_sources(sources):
    """Loader name → a source file. torchvision's smallest model would double the time of a run."""
    directory = sources["smp"].parent
    torch.manual_seed(0)
    lraspp = torchvision.models.segmentation.lraspp_mobilenet_v3_large(
        weights_backbone=None, num_classes=len(COARSE_CLASSES)
    )
    for _ in range(20):  # with the initial batch statistics, its activations would vanish
        lraspp(torch.randn(2, 3, 32, 32))
    torch.save({"model": lraspp.state_dict(), "step": 3}, directory / "lraspp.pth")
    model_table = {
        "loader": "torchvision",
        "architecture": "lraspp_mobilenet_v3_large",
        "weights": "lraspp.pth",
        "classes": COARSE_CLASSES,
    }
    source_file = write_source_file(directory, "torchvision", model_table, class_map=COARSE_CLASS_MAP)
    return {"smp": sources["smp"], "torchvision": source_file, "ucda": sources["ucda"]}


@pytest.fixture(scope="session")
def adapt_images(images, camvid11):
    """`ucda.run_adaptation` on `images`, with the quick settings by default."""
    return partial(ucda.run_adaptation, images, classes=camvid11, settings=QUICK_SETTINGS)


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, adapt_images, sources):
    """The directory of a run with all three sources."""
    output_directory = tmp_path_factory.mktemp("finished") / "run"
    return adapt_images(sources=list(sources.values()), output_directory=output_directory).directory


@pytest.fixture
def run_quick_adaptation(tmp_path, adapt_images):
    return partial(adapt_images, output_directory=tmp_path / "run")


@pytest.fixture(scope="session")
def jpeg(images):
    return encode_image(read_image(images / "a.png"), 1024)


@pytest.fixture
def owner_harness(tmp_path, sources, camvid11, jpeg):
    """An owner that holds image 0. Its source file is `tmp_path`/s.toml."""
    from tests.support.protocol import OwnerHarness, get_failure_code  # most unit tests need no Flower

    source_file = write_edited_source(sources["smp"], tmp_path / "s.toml", {})
    harness = OwnerHarness(source_file, tmp_path / "state", camvid11)
    assert get_failure_code(harness.send_request(put_images={"images": [{"data": jpeg}]})) is None
    return harness


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Runs a command in this process, and returns its exit code or error text, its stdout and its stderr."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["ucda", *map(str, arguments)])
        with pytest.raises(SystemExit) as system_exit:
            main()
        return (system_exit.value.code, *capsys.readouterr())

    return run_command
