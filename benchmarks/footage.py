"""Generated frames and tiny source models, for measuring the data path."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

import ucda
from ucda.common.atomic_io import write_toml
from ucda.common.data.classes import load_classes
from ucda.common.data.grid import STRIDE, Size
from ucda.common.models.device import Device
from ucda.common.models.serialisation import load_model, save_model
from ucda.common.models.student import Architecture
from ucda.common.parallel import read_files_parallel
from ucda.common.training.trainer import TrainingConfig
from ucda.demo import synthetic_scenes

CLASSES = load_classes("cityscapes19")
TINY_ARCHITECTURE = Architecture(backbone="test_resnet", pretrained=False, width=8)
TINY_MODEL_NAME = "tiny"
_SCENE_STYLES = ("daylight", "dusk", "fog")
_MAX_SCENE_COUNT = 200
_SOURCE_IMAGE_COUNT = 30
_SOURCE_IMAGE_SIZE = (128, 256)
_SOURCE_TRAINING = TrainingConfig(
    steps=150,
    batch_size=4,
    crop=(128, 128),
    optimiser="adamw",
    backbone_lr=1e-2,
    head_lr=1e-2,
    weight_decay=0,
)


def generate_scene(seed: int, size: Size) -> tuple[Image.Image, Image.Image]:
    """Return a street image and its mask of train ids. Noise makes the image compress like a real frame."""
    rng = np.random.default_rng(seed)
    image, mask = synthetic_scenes.generate_street_scene(_SCENE_STYLES[seed % len(_SCENE_STYLES)], rng)
    pixels = np.asarray(image.resize(size[::-1], Image.Resampling.BICUBIC), np.int16)
    noisy_pixels = (pixels + rng.integers(-6, 7, (*size, 1), np.int16)).clip(0, 255).astype(np.uint8)
    id_table = np.array([CLASSES.find_ids(name)[0] for name in synthetic_scenes.CLASSES], np.uint8)
    train_ids = Image.fromarray(id_table[np.asarray(mask)])
    return Image.fromarray(noisy_pixels), train_ids.resize(size[::-1], Image.Resampling.NEAREST)


def write_frames(directory: Path, frame_count: int, size: Size, duplicate_interval: int = 0) -> None:
    """Write random crops of generated scenes. Every `duplicate_interval`-th copies its predecessor."""
    directory.mkdir(parents=True)
    height, width = size
    margin = height // 4

    def get_frame_path(index: int) -> Path:
        return directory / f"{index:06d}.jpg"

    def write_crops(scene_index: int) -> None:
        image, _ = generate_scene(scene_index, (height + margin, width + margin))
        rng = np.random.default_rng(scene_index)
        for index in range(scene_index, frame_count, _MAX_SCENE_COUNT):
            left, top = rng.integers(margin, size=2).tolist()
            image.crop((left, top, left + width, top + height)).save(get_frame_path(index), quality=85)

    read_files_parallel(write_crops, range(min(frame_count, _MAX_SCENE_COUNT)))
    if duplicate_interval:
        for index in range(duplicate_interval - 1, frame_count, duplicate_interval):
            get_frame_path(index).write_bytes(get_frame_path(index - 1).read_bytes())


def write_sources(directory: Path, source_count: int, device: Device) -> list[Path]:
    """Write one tiny model into `directory`, and return `source_count` source files that load it."""
    _train_tiny_model(directory / TINY_MODEL_NAME, device)
    source_files = [directory / f"owner-{index}.toml" for index in range(source_count)]
    for path in source_files:
        model_table = {"loader": "ucda", "weights": TINY_MODEL_NAME}
        write_toml(path, {"name": path.stem, "model": model_table, "preprocessing": {"height": 128}})
    return source_files


def _train_tiny_model(model_directory: Path, device: Device) -> None:
    """A briefly trained model's logits compress like a real model's."""
    with TemporaryDirectory() as temporary_name:
        workspace = Path(temporary_name)
        for name in ("images", "labels"):
            (workspace / name).mkdir()
        for index in range(_SOURCE_IMAGE_COUNT):
            image, mask = generate_scene(index, _SOURCE_IMAGE_SIZE)
            if index == 0:
                # A model sends no logits for a class that is in no mask, so each class gets one grid cell.
                for class_id in range(len(CLASSES)):
                    mask.paste(class_id, (class_id * STRIDE, 0, (class_id + 1) * STRIDE, STRIDE))
            image.save(workspace / "images" / f"{index:03d}.png")
            mask.save(workspace / "labels" / f"{index:03d}.png")
        ucda.train_source_model(
            workspace / "images",
            workspace / "labels",
            encoding="cityscapes-train-ids",
            classes=CLASSES,
            output_directory=workspace / "trained",
            settings={
                "balance": 0,
                "checkpoint_steps": _SOURCE_TRAINING.steps,
                "model": TINY_ARCHITECTURE.model_dump(exclude_none=True),
                "training": _SOURCE_TRAINING.model_dump(),
            },
            device=device.name,
        )
        model = load_model(workspace / "trained" / "model")
    # `ucda predict` is timed at the frames' own size, not downscaled to the training size.
    model.preprocessing = model.preprocessing.model_copy(update={"longest_side": None})
    save_model(model, TINY_ARCHITECTURE, model_directory)
