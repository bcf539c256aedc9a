"""The whole workflow on generated scenes: train three owners, adapt to unseen weather, and compare."""

import shutil
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from ucda.api.adapt import run_adaptation
from ucda.api.evaluate import Score, evaluate_models
from ucda.api.predictor import Predictor, load_model
from ucda.api.train import train_source_model
from ucda.common.atomic_io import require_empty_directory, write_toml
from ucda.common.data.classes import ClassSet, load_classes
from ucda.common.data.image_files import find_images
from ucda.common.data.images import read_image
from ucda.common.data.mask_reader import MaskReader
from ucda.common.errors import UserError
from ucda.common.progress import logger
from ucda.common.training.trainer import derive_seed
from ucda.demo import synthetic_scenes
from ucda.server.media.visualisation import draw_contact_sheet, draw_legend, draw_overlay, stack_vertically

_TARGET_IMAGE_COUNT = 160
_TEST_IMAGE_COUNT = 60
_OWNER_IMAGE_COUNT = 160
_COMPARISON_IMAGE_COUNT = 4
_OWNER_STEPS = 200
_REFINE_STEPS = 50
_DISTIL_STEPS = 300
_TRAINING = {
    "batch_size": 8,
    "crop": [synthetic_scenes.HEIGHT, 96],
    "optimiser": "adamw",
    "backbone_lr": 4e-3,
    "head_lr": 4e-3,
    "momentum": 0.9,
    "weight_decay": 0.01,
    "jitter": 0,
    "freeze_batch_norm": False,
}

Scene = tuple[Image.Image, np.ndarray]
"""An image and its mask."""


@dataclass(frozen=True)
class _Owner:
    style: str
    backbone: str
    class_renames: dict[str, str] = field(default_factory=dict)
    """The scenes' class → this owner's name for it."""


# Each has its own architecture. Their class lists are finer than the target's, renamed, and the same.
_OWNERS = [
    _Owner("daylight", "resnet10t"),
    _Owner("dusk", "test_resnet", {"truck": "car", "sidewalk": "pavement", "person": "pedestrian"}),
    _Owner("fog", "test_efficientnet", {"truck": "car"}),
]


def find_output_directory() -> Path:
    """Return the first of demo, demo-2, ... that does not exist."""
    candidates = (Path("demo" if number == 1 else f"demo-{number}") for number in count(1))
    return next(path for path in candidates if not path.exists())


def write_party_files(directory: Path, seed: int, party: str, device: str) -> None:
    """Write only what one party of the demo would hold, for trying a real federation."""
    require_empty_directory(directory)
    owners_by_style = {owner.style: owner for owner in _OWNERS}
    if party == "coordinator":
        _write_coordinator_files(directory, seed)
    elif party in owners_by_style:
        _train_owner(directory, owners_by_style[party], seed, device)
    else:
        raise UserError(f"--party is '{party}', expected coordinator, {', '.join(owners_by_style)}.")


def run_demo(directory: Path, seed: int, device: str) -> list[Score]:
    """Return each source's score, and then the student's."""
    require_empty_directory(directory)
    styles = [owner.style for owner in _OWNERS]
    logger.info(f"Owners train on {', '.join(styles)}. The target is {synthetic_scenes.RAIN}, unlabelled.")
    source_files = [_train_owner(directory, owner, seed, device) for owner in _OWNERS]
    class_file = _write_coordinator_files(directory, seed)
    test_images = directory / "test" / "images"
    test_labels = directory / "test" / "labels"
    run = run_adaptation(
        directory / "target",
        classes=class_file,
        sources=source_files,
        output_directory=directory / "run",
        settings=directory / "settings.toml",
        validation_images=test_images,
        validation_labels=test_labels,
        encoding=class_file,
        device=device,
    )
    predictors = [load_model(model, classes=class_file, device=device) for model in (*source_files, run)]
    scores = evaluate_models(
        predictors, images=test_images, labels=test_labels, encoding=class_file, classes=class_file
    )
    scores = [replace(score, model=name) for name, score in zip([*styles, "student"], scores, strict=True)]
    _draw_comparison(directory / "test", class_file, predictors, scores).save(directory / "before-after.png")
    return scores


def _generate_scenes(style: str, scene_count: int, class_ids: list[int], seed: int) -> list[Scene]:
    """`class_ids` gives the mask value for each of the generator's classes."""
    rng = np.random.default_rng(seed)
    id_table = np.array(class_ids, np.uint8)
    scenes = (synthetic_scenes.generate_street_scene(style, rng) for _ in range(scene_count))
    return [(image, id_table[mask]) for image, mask in scenes]


def _write_labelled_scenes(directory: Path, scenes: list[Scene]) -> None:
    for name in ("images", "labels"):
        (directory / name).mkdir(parents=True)
    for index, (image, mask) in enumerate(scenes):
        image.save(directory / "images" / f"{index:03d}.png")
        Image.fromarray(mask).save(directory / "labels" / f"{index:03d}.png")


def _write_coordinator_files(directory: Path, seed: int) -> Path:
    """Write the target images, the test set and the run's settings. Return the class file."""
    names = [name for name in synthetic_scenes.CLASSES if name != "truck"]
    colours = load_classes("cityscapes19").colours
    classes = ClassSet(
        classes=names, merges={"car": ["truck"]}, colours={name: colours[name] for name in names}
    )
    write_toml(directory / "classes.toml", classes.model_dump(exclude_defaults=True))
    class_ids = [classes.find_ids(name)[0] for name in synthetic_scenes.CLASSES]
    scene_count = _TEST_IMAGE_COUNT + _TARGET_IMAGE_COUNT
    scenes = _generate_scenes(synthetic_scenes.RAIN, scene_count, class_ids, derive_seed(seed, 0))
    _write_labelled_scenes(directory / "test", scenes[:_TEST_IMAGE_COUNT])
    (directory / "target").mkdir()
    for index in range(_TEST_IMAGE_COUNT, scene_count):
        scenes[index][0].save(directory / "target" / f"{index:03d}.png")
    settings = {
        "seed": seed,
        "student": {"backbone": "resnet10t", "pretrained": False, "width": 32},
        "refine": {"steps": _REFINE_STEPS, "batch_size": _TRAINING["batch_size"], "crop": _TRAINING["crop"]},
        "distil": {"steps": _DISTIL_STEPS} | _TRAINING,
    }
    write_toml(directory / "settings.toml", settings)
    return directory / "classes.toml"


def _train_owner(directory: Path, owner: _Owner, demo_seed: int, device: str) -> Path:
    """Train the owner's model on scenes of its style, and return its source file."""
    seed = derive_seed(demo_seed, 1 + _OWNERS.index(owner))
    renamed_classes = [owner.class_renames.get(name, name) for name in synthetic_scenes.CLASSES]
    class_names = list(dict.fromkeys(renamed_classes))
    scenes = _generate_scenes(
        owner.style, _OWNER_IMAGE_COUNT, list(map(class_names.index, renamed_classes)), seed
    )
    settings: dict[str, Any] = {
        "seed": seed,
        "balance": 0,
        "checkpoint_steps": _OWNER_STEPS,
        "model": {"backbone": owner.backbone, "pretrained": False, "width": 32},
        "training": {"steps": _OWNER_STEPS} | _TRAINING,
    }
    logger.info(f"Training the owner {owner.style}.")
    with TemporaryDirectory() as temporary_name:
        workspace = Path(temporary_name)
        class_file = workspace / "classes.toml"
        write_toml(class_file, {"classes": class_names})
        _write_labelled_scenes(workspace, scenes)
        train_source_model(
            workspace / "images",
            workspace / "labels",
            encoding=class_file,
            classes=class_file,
            output_directory=workspace / "trained",
            settings=settings,
            device=device,
        )
        shutil.copytree(workspace / "trained" / "model", directory / "sources" / owner.style)
    source_file = directory / "sources" / f"{owner.style}.toml"
    write_toml(source_file, {"name": owner.style, "model": {"loader": "ucda", "weights": owner.style}})
    return source_file


def _draw_comparison(
    test_directory: Path, class_file: Path, predictors: list[Predictor], scores: list[Score]
) -> Image.Image:
    """Draw a row for each of a few test images: the image, each source, the student and the ground truth."""
    classes = predictors[0].classes
    mask_reader = MaskReader.create(str(class_file), classes)
    captions = [
        f"{'After' if score is scores[-1] else 'Before'}: {score.model}, {score.miou:.1f} mIoU"
        for score in scores
    ]
    captions = [f"Unseen {synthetic_scenes.RAIN}", *captions, "True mask"]
    tiles = []
    for name in find_images(test_directory / "images")[:_COMPARISON_IMAGE_COUNT]:
        image = read_image(test_directory / "images" / name)
        masks = [predictor.predict_class_ids(image) for predictor in predictors]
        masks.append(mask_reader.read(test_directory / "labels" / name))
        views = [image, *(draw_overlay(image, mask, classes, 0.75) for mask in masks)]
        tiles += [(caption, [view]) for caption, view in zip(captions, views, strict=True)]
    sheet = draw_contact_sheet(tiles, len(captions), 2 * synthetic_scenes.WIDTH)
    return stack_vertically(sheet, draw_legend(classes, range(len(classes)), sheet.width))
