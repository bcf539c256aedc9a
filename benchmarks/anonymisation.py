"""The built-in anonymiser: its recall against ground-truth masks, or with --task its cost in mIoU."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from benchmarks.experiment import Experiment
from benchmarks.tasks import create_task_parser, list_tasks
from ucda.common.data.classes import load_classes
from ucda.common.data.images import read_image
from ucda.common.data.mask_reader import MaskReader
from ucda.common.data.pairing import pair_masks
from ucda.common.models.device import select_device
from ucda.common.process import configure_logging, configure_model_process
from ucda.server.media.anonymiser import DetectorAnonymiser, blur_regions

Box = tuple[int, int, int, int]
_SPLITS = {
    "bdd100k/train": "bdd100k",
    "bdd100k/val": "bdd100k",
    "kitti/train": "cityscapes-ids",
}
_MASK_CLASSES = load_classes("cityscapes19")
# At these heights in pixels, a head is about 6 pixels high and a plate's characters about 3.
_MIN_PERSON_HEIGHT = 40
_MIN_CAR_HEIGHT = 50
_MIN_COVERAGE = 0.9


def read_labelled_frames(directory: Path, encoding: str) -> Iterator[tuple[Image.Image, np.ndarray]]:
    reader = MaskReader.create(encoding, _MASK_CLASSES)
    for image_path, mask_path in pair_masks(directory / "images", directory / "labels"):
        yield read_image(image_path), reader.read(mask_path).numpy()


def _list_components(
    mask: np.ndarray, class_names: list[str], min_height: int
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield the top, the left and the pixels of each connected region of those classes."""
    labels, _ = ndimage.label(np.isin(mask, [_MASK_CLASSES.classes.index(name) for name in class_names]))
    for label, (rows, columns) in enumerate(ndimage.find_objects(labels), 1):
        if rows.stop - rows.start >= min_height:
            yield rows.start, columns.start, labels[rows, columns] == label


def list_head_boxes(mask: np.ndarray, min_height: int = _MIN_PERSON_HEIGHT) -> list[Box]:
    """The head is taken as the top seventh of a person. A group that touches counts as one."""
    boxes = []
    for top, left, pixels in _list_components(mask, ["person", "rider"], min_height):
        head_height = len(pixels) // 7
        columns = pixels[:head_height].any(0).nonzero()[0].tolist()
        boxes.append((left + columns[0], top, left + columns[-1] + 1, top + head_height))
    return boxes


def measure_recall(directory: Path, encoding: str, output_directory: Path) -> None:
    """Print the share of heads and of cars' lower halves that are blurred, and save each blurred frame."""
    anonymiser = DetectorAnonymiser(select_device())
    hits: dict[str, list[bool]] = {"heads": [], "cars": []}
    durations = []
    for index, (image, mask) in enumerate(read_labelled_frames(directory, encoding)):
        if not (head_boxes := list_head_boxes(mask)) and max(image.size) < 1000:
            continue
        start_time = time.monotonic()
        regions = anonymiser.find_regions(image)
        durations.append(time.monotonic() - start_time)
        is_blurred = np.zeros(mask.shape, bool)
        for region in regions:
            left, top, right, bottom = (max(0, round(side)) for side in region.box)
            is_blurred[top:bottom, left:right] = True
        is_person = np.isin(mask, [_MASK_CLASSES.classes.index(name) for name in ("person", "rider")])
        for left, top, right, bottom in head_boxes:
            window = np.s_[top:bottom, left:right]
            hits["heads"].append(is_blurred[window][is_person[window]].mean() >= _MIN_COVERAGE)
            if not hits["heads"][-1]:
                print(f"  missed a head at {left}, {top}, {bottom - top} pixels high, in frame {index}")
        for top, left, pixels in _list_components(mask, ["car", "truck", "bus"], _MIN_CAR_HEIGHT):
            height, width = pixels.shape
            window = np.s_[top + height // 2 : top + height, left : left + width]
            hits["cars"].append(is_blurred[window][pixels[height // 2 :]].mean() >= _MIN_COVERAGE)
        blur_regions(image, regions).save(
            output_directory / f"{directory.parent.name}-{directory.name}-{index}.jpg"
        )
    counts = ", ".join(f"{sum(values)} of {len(values)} {name}" for name, values in hits.items())
    print(
        f"{directory.parent.name}/{directory.name}: {counts}; {np.mean(durations):.1f} s a frame", flush=True
    )


@configure_logging()
def main() -> None:
    parser = create_task_parser(__doc__)
    parser.add_argument("--split", default="test")
    arguments = parser.parse_args()
    configure_model_process()
    if not arguments.task:
        (arguments.out / "blurred").mkdir(parents=True, exist_ok=True)
        for split, encoding in _SPLITS.items():
            measure_recall(arguments.streets / split, encoding, arguments.out / "blurred")
        return
    (task,) = list_tasks(arguments.streets, arguments.task)
    experiment = Experiment(task, arguments.out / task.name, select_device())
    runs = {
        "sharp": experiment.run_default_recipe(0),
        "blurred": replace(experiment, is_blurred=True).run_adaptation("blurred-0", {"seed": 0}),
    }
    for name, run in runs.items():
        score = experiment.score_student(run, arguments.split)
        print(
            f"{name}: {score.miou:.2f} mIoU; "
            + ", ".join(f"{key} {iou or 0:.1f}" for key, iou in score.iou.items())
        )


if __name__ == "__main__":
    main()
