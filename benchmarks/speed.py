"""The speed of ucda against plain PyTorch and other baselines.

python -m benchmarks.speed [STREETS] [--only PART ...] [--steps FRACTION]

Only `training`, `selection` and `help` run without STREETS.
"""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import ucda
from benchmarks import plain
from benchmarks.end_to_end import measure_paper_recipe
from benchmarks.footage import CLASSES, generate_scene
from benchmarks.timing import TimedFunction, compare_with_baselines, time_in_alternation
from ucda.api.evaluate import count_confusions
from ucda.clients.source_file import Source
from ucda.clients.teacher import predict_grid_logits
from ucda.common.data.codec import encode_logits
from ucda.common.data.grid import Size, compute_grid_size
from ucda.common.data.image_files import find_images
from ucda.common.data.images import convert_to_tensor, read_image
from ucda.common.data.labelled_dataset import LabelledDataset, store_pairs
from ucda.common.data.mask_reader import MaskReader
from ucda.common.data.masks import decode_mask
from ucda.common.data.prototypes import Prototypes
from ucda.common.models.device import Device, select_device
from ucda.common.models.segmenter import IDENTITY_VIEW
from ucda.common.models.student import Architecture
from ucda.common.process import configure_model_process
from ucda.common.progress import logger
from ucda.common.store import Store
from ucda.common.training.crop_dataset import CropDataset
from ucda.common.training.objective import CollaborativeObjective, LossWeights
from ucda.common.training.trainer import Trainer
from ucda.server.method.fusion import Prediction, fuse_predictions
from ucda.server.run.recipe import Workload, resolve_settings

SYNTHETIC_PARTS = ["training", "selection", "help"]
PARTS = [*SYNTHETIC_PARTS, "codec", "evaluate", "predict", "predict-mask", "end-to-end"]
FRAME_SIZE: Size = (512, 1024)
_TRAINING_IMAGE_COUNT = 24


def time_command(*arguments: object) -> float:
    """Return the median seconds of a `ucda` command. `{}` in an argument is replaced by the call's index."""
    command = [Path(sys.executable).with_name("ucda"), *arguments]
    call_indices = count()

    def run_command() -> None:
        index = next(call_indices)
        subprocess.run([str(argument).format(index) for argument in command], capture_output=True, check=True)

    return time_in_alternation({"ucda": run_command}, {}, repeat_count=5)["ucda"].seconds


def measure_training(
    scratch_directory: Path,
    backbone: str,
    step_count: int,
    repeat_count: int,
    device: Device,
    autocast_modes: Sequence[bool] = (False, True),
) -> Trainer:
    """Time cross-entropy training on crops of `FRAME_SIZE` files, or on whole frames on a GPU."""
    dataset = LabelledDataset(
        scratch_directory / "images", scratch_directory / "labels", "cityscapes-train-ids"
    )
    image_store = Store(scratch_directory / "stored-images")
    label_store = Store(scratch_directory / "stored-labels")
    if not dataset.images.exists():
        dataset.images.mkdir()
        dataset.labels.mkdir()
        for index in range(_TRAINING_IMAGE_COUNT):
            image, mask = generate_scene(index, FRAME_SIZE)
            image.save(dataset.images / f"{index}.jpg", quality=95)
            mask.save(dataset.labels / f"{index}.png")
        store_pairs([dataset], CLASSES, max(FRAME_SIZE), image_store, label_store)
    overrides: dict[str, Any] = {"steps": 10_000, "backbone_lr": 1e-4}
    if device.is_cuda:
        overrides |= {"crop": FRAME_SIZE, "batch_size": 4}
    settings = resolve_settings({"recipe": "paper", "distil": overrides}, Workload(device.kind), "benchmark")
    config = settings.distil
    model = Architecture(backbone=backbone, pretrained=False).create_model(CLASSES, range(len(CLASSES)), None)

    def create_baseline(use_autocast: bool) -> TimedFunction:
        plain_model = plain.Model(model.net, device.torch_device, use_autocast)
        return lambda: plain.train_model(plain_model, dataset.pairs, config, step_count)

    baselines = {"autocast" if mode else "float32": create_baseline(mode) for mode in autocast_modes}
    trainer = Trainer(model, config, device)
    crops = CropDataset(image_store, label_store, len(CLASSES), config, seed=0)
    objective = CollaborativeObjective.create(
        model.match_classes(CLASSES), len(CLASSES), LossWeights(positive=0, negative=0)
    )
    crop_height, crop_width = config.crop
    timings = compare_with_baselines(
        f"{step_count} training steps, {backbone}, {config.batch_size} × {crop_width}×{crop_height}",
        lambda: trainer.fit(crops, objective, trainer.step + step_count),
        baselines,
        repeat_count,
    )
    image_rate = step_count * config.batch_size / timings["ucda"].seconds
    print(f"  {image_rate:.1f} images a second. {device.describe_peak_memory()}", flush=True)
    return trainer


def measure_selection(size: Size, owner_count: int = 3) -> None:
    """Time Eq. 2-3 on the grid, against the same equations at image size."""
    logits = 3 * torch.randn(owner_count, 1, len(CLASSES), *size)
    row_count, column_count = compute_grid_size(size)
    abstains = torch.zeros(row_count, column_count, dtype=torch.bool)
    membership = torch.eye(len(CLASSES))
    predictions = [
        Prediction.from_planes(owner_logits[0, :, :row_count, :column_count], abstains, membership)
        for owner_logits in logits
    ]
    prototypes = [Prototypes.from_logits(prediction.logits) for prediction in predictions]
    prototype_means = torch.stack([owner_prototypes.means for owner_prototypes in prototypes])
    compare_with_baselines(
        f"reliability and selection, {size[1]}×{size[0]}",
        lambda: fuse_predictions(predictions, prototypes, "cosine").build_supervision(0.8),
        # Only the shape is returned, because the result is pickled between processes.
        {"at image size": lambda: plain.select_supervision(logits, prototype_means)[0].shape},
        repeat_count=9,
    )


def read_street_frames(streets_directory: Path, size: Size, frame_count: int) -> list[Image.Image]:
    directory = streets_directory / "camvid" / "val" / "images"
    return [read_image(directory / name).resize(size[::-1]) for name in find_images(directory)[:frame_count]]


def measure_codec(streets_directory: Path, source_name: str, size: Size, device: Device) -> None:
    """Time the encoding of logits, as a fraction of the forward pass that computes them."""
    model = Source.read(streets_directory / "sources" / f"{source_name}.toml").load_model().move_to(device)
    frames = read_street_frames(streets_directory, size, 8)

    def predict_frames() -> list[tuple[Tensor, Tensor]]:
        class_map = model.match_classes(model.classes)
        return list(predict_grid_logits(model, class_map, map(convert_to_tensor, frames), [IDENTITY_VIEW]))

    predictions = predict_frames()

    def encode_predictions() -> list[bytes]:
        return [encode_logits(logits, abstains, 0.1) for logits, abstains in predictions]

    timings = time_in_alternation({"forward": predict_frames, "codec": encode_predictions}, {}, 3)
    fraction = timings["codec"].seconds / timings["forward"].seconds
    print(f"codec, {source_name}, {size[1]}×{size[0]}: {fraction:.1%} of one forward pass", flush=True)


def measure_evaluation(streets_directory: Path, scratch_directory: Path, mask_count: int = 100) -> None:
    """Time reading ground-truth masks and stored predictions, and counting their confusion matrix."""
    from cityscapesscripts.evaluation import evalPixelLevelSemanticLabeling as cityscapes

    label_directory = streets_directory / "kitti" / "train" / "labels"
    mask_reader = MaskReader.create("cityscapes-ids", CLASSES)
    id_table = np.array([cityscapes.trainId2label[train_id].id for train_id in range(len(CLASSES))], np.uint8)
    truth_paths = [scratch_directory / f"true-{index}.png" for index in range(mask_count)]
    # cityscapesScripts reads predictions as label ids, and ucda as train ids.
    label_id_paths = [scratch_directory / f"ids-{index}.png" for index in range(mask_count)]
    train_id_paths = [scratch_directory / f"train-ids-{index}.png" for index in range(mask_count)]
    for index, name in enumerate(find_images(label_directory)[:mask_count]):
        mask = Image.open(label_directory / name).convert("L")
        mask.resize((2048, 1024), Image.Resampling.NEAREST).save(truth_paths[index])
        shifted_ids = mask_reader.read(truth_paths[index]).roll((9, 9), (0, 1))
        predicted_ids = shifted_ids.clamp(max=len(CLASSES) - 1).numpy()
        Image.fromarray(predicted_ids).save(train_id_paths[index])
        Image.fromarray(id_table[predicted_ids]).save(label_id_paths[index])

    def evaluate_with_cityscapes() -> dict[str, float]:
        options = cityscapes.args
        options.evalInstLevelScore = False
        options.quiet = True
        options.JSONOutput = False
        options.exportFile = str(scratch_directory / "result.json")
        result = cityscapes.evaluateImgLists(
            list(map(str, label_id_paths)), list(map(str, truth_paths)), options
        )
        return result["classScores"]

    def read_example(pair: tuple[Path, Path]) -> tuple[Tensor, Tensor]:
        prediction_path, truth_path = pair
        return decode_mask(prediction_path.read_bytes()), mask_reader.read(truth_path)

    def evaluate_with_ucda() -> dict[str, float | None]:
        pairs = list(zip(train_id_paths, truth_paths, strict=True))
        return count_confusions(pairs, read_example, [lambda class_ids: class_ids], CLASSES)[0].compute_iou()

    baseline_name = f"cityscapesScripts ({'compiled' if cityscapes.CSUPPORT else 'pure Python'})"
    timings = compare_with_baselines(
        f"evaluate, {mask_count} masks of 2048×1024",
        evaluate_with_ucda,
        {baseline_name: evaluate_with_cityscapes},
        repeat_count=7,
    )
    baseline_ious = timings[baseline_name].result
    max_difference = max(
        abs(100 * baseline_ious[class_name] - iou)
        for class_name, iou in timings["ucda"].result.items()
        if iou is not None
    )
    print(f"  the IoUs differ by at most {max_difference:.1g}", flush=True)


def measure_prediction(
    streets_directory: Path, scratch_directory: Path, size: Size, frame_count: int, device: Device
) -> None:
    """Time loading a model, and writing a mask and an overlay for each image file."""
    source = Source.read(streets_directory / "sources" / "kitti.toml")
    palette = np.array(CLASSES.build_palette(), np.uint8)
    call_indices = count()
    image_directory = scratch_directory / f"frames-{size[0]}"
    image_directory.mkdir()
    for index, frame in enumerate(read_street_frames(streets_directory, size, frame_count)):
        frame.save(image_directory / f"{index}.jpg", quality=95)

    def predict_with_ucda() -> None:
        output_directory = image_directory.with_suffix(f".{next(call_indices)}")
        ucda.predict_files(
            source.path, image_directory, output_directory=output_directory, device=device.name
        )

    @torch.inference_mode()
    def predict_with_eager_float32() -> None:
        model = plain.Model(source.load_model().net, device.torch_device, use_autocast=False).eval()
        for path in image_directory.iterdir():
            image = Image.open(path).convert("RGB")
            pixels = plain.preprocess_image(image)[None].to(model.device)
            class_ids = model(pixels)[0].argmax(0).byte().cpu().numpy()
            Image.fromarray(class_ids).save(scratch_directory / "mask.png")
            overlay = Image.blend(image, Image.fromarray(palette[class_ids]), 0.55)
            overlay.save(scratch_directory / "overlay.jpg", quality=90)

    compare_with_baselines(
        f"predict, {frame_count} files of {size[1]}×{size[0]}",
        predict_with_ucda,
        {"eager float32": predict_with_eager_float32},
    )
    seconds = time_command(
        "predict", source.path, image_directory / "0.jpg", "--out", f"{image_directory}-{{}}"
    )
    print(f"  the whole command on one such file, with its start: {seconds:.1f} s", flush=True)


def measure_predict_mask(streets_directory: Path, size: Size, frame_count: int, device: Device) -> None:
    """Time `predict_mask` as a user's script calls it: on decoded images, in a process that is not tuned."""
    source = Source.read(streets_directory / "sources" / "kitti.toml")
    frames = read_street_frames(streets_directory, size, frame_count)
    predictor = ucda.load_model(source.path, device=device.name)
    plain_model = plain.Model(source.load_model().net, device.torch_device, use_autocast=False).eval()

    def predict_with_ucda() -> None:
        for frame in frames:
            predictor.predict_mask(frame)

    def predict_with_eager_float32() -> None:
        with torch.inference_mode():
            for frame in frames:
                pixels = plain.preprocess_image(frame)[None].to(plain_model.device)
                plain_model(pixels)[0].argmax(0).byte().cpu().numpy()

    untuned_functions = {"script": predict_with_ucda, "eager": predict_with_eager_float32}
    timings = time_in_alternation({"tuned": predict_with_ucda}, untuned_functions, repeat_count=5)
    script_ms, tuned_ms, eager_ms = (
        1000 * timings[name].seconds / frame_count for name in ("script", "tuned", "eager")
    )
    print(
        f"predict_mask, {size[1]}×{size[0]}: {script_ms:.0f} ms, eager float32 {eager_ms:.0f} ms, "
        f"{eager_ms / script_ms:.2f}×; with the commands' allocator settings {tuned_ms:.0f} ms",
        flush=True,
    )


def measure_part(
    part: str, streets_directory: Path, scratch_directory: Path, step_fraction: float, device: Device
) -> None:
    match part:
        case "training" if device.is_cuda:
            for backbone in ("deeplabv2-resnet101", "segformer-b5"):
                measure_training(scratch_directory, backbone, step_count=64, repeat_count=1, device=device)
        case "training":
            for backbone in ("resnet18", "vit_small_patch16_224"):
                measure_training(scratch_directory, backbone, step_count=6, repeat_count=5, device=device)
        case "selection":
            measure_selection((240, 320))
            measure_selection(FRAME_SIZE)
        case "help":
            print(f"ucda --help: {time_command('--help'):.2f} s", flush=True)
        case "codec":
            for source_name in ("kitti", "idda-town12", "idda-town3"):
                measure_codec(streets_directory, source_name, FRAME_SIZE, device)
        case "evaluate":
            measure_evaluation(streets_directory, scratch_directory)
        case "predict":
            measure_prediction(streets_directory, scratch_directory, (240, 320), 60, device)
            measure_prediction(streets_directory, scratch_directory, (1024, 2048), 6, device)
        case "predict-mask":
            measure_predict_mask(streets_directory, (240, 320), 20, device)
            measure_predict_mask(streets_directory, (1024, 2048), 2, device)
        case "end-to-end":
            measure_paper_recipe(streets_directory, scratch_directory, step_fraction, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("streets", type=Path, nargs="?")
    parser.add_argument("--only", choices=PARTS, nargs="+")
    parser.add_argument(
        "--steps", type=float, default=0.15, help="The fraction of the recipe's steps that end-to-end runs."
    )
    arguments = parser.parse_args()
    available_parts = PARTS if arguments.streets else SYNTHETIC_PARTS
    parts = arguments.only or available_parts
    if unavailable_parts := [part for part in parts if part not in available_parts]:
        parser.error(f"STREETS is required for --only {' '.join(unavailable_parts)}")
    logger.disabled = True
    # The baselines' processes inherit GOMP_SPINCOUNT, but not the allocator and GC settings.
    configure_model_process()
    device = select_device()
    for part in parts:
        with TemporaryDirectory() as temporary_name:
            measure_part(part, arguments.streets, Path(temporary_name), arguments.steps, device)


if __name__ == "__main__":
    main()
