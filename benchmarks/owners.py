"""The default recipe against its best source, by class, over weak, medium and strong owners.

Each row is scored on the masks of the frames that it adapted to, after the run, and shows the quality check's
verdict beside the truth. Features and the owners' first predictions are cached in --out, so a further
--variant of the settings costs only the stages that follow them.

python -m benchmarks.owners STREETS --out DIR [--rows ROW ...] [--variant NAME --config FILE]
"""

import argparse
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL import Image

import ucda
from benchmarks.experiment import Experiment, read_summary
from benchmarks.fine_tuned_sources import write_fine_tuned_source
from benchmarks.tasks import Task
from ucda.common.atomic_io import write_json
from ucda.common.config import merge_tables, read_toml
from ucda.common.data.classes import ClassSet, load_classes
from ucda.common.data.grid import Size
from ucda.common.data.labelled_dataset import LabelledDataset
from ucda.common.data.pairing import pair_masks
from ucda.common.models.device import Device, select_device
from ucda.common.process import configure_logging, configure_model_process
from ucda.server.method.confusion import compute_mean_iou
from ucda.server.report.quality_check import MIN_RETAINED_FRACTION, MIN_SOURCE_IOU
from ucda.server.run.stored_run import StoredRun

_ENCODINGS = {"camvid": "camvid11", "kitti": "cityscapes-ids", "bdd100k": "bdd100k"}
_COARSE_MERGES = {
    "drivable": ("road",),
    "non-drivable": ("sidewalk", "terrain"),
    "living things": ("person", "rider"),
    "vehicles": ("car", "truck", "bus", "train", "motorcycle", "bicycle"),
    "roadside objects": ("wall", "fence", "pole", "traffic light", "traffic sign"),
    "far objects": ("building", "vegetation"),
}
_CLASS_SETS = {
    "camvid11": load_classes("camvid11"),
    "cityscapes19": load_classes("cityscapes19"),
    "coarse": ClassSet(classes=(*_COARSE_MERGES, "sky"), merges=_COARSE_MERGES),
}


@dataclass(frozen=True)
class Frames:
    """A selection from a data set's train split."""

    dataset: str
    indices: slice
    size: Size | None = None
    upside_down: bool = False


FRAMES = {
    "camvid": Frames("camvid", slice(None)),
    "camvid-74": Frames("camvid", slice(None, None, 5)),
    "camvid-13": Frames("camvid", slice(None, None, 30)),
    "camvid-upside-down": Frames("camvid", slice(None, None, 12), upside_down=True),
    "kitti-70": Frames("kitti", slice(None, None, 2)),
    "bdd100k": Frames("bdd100k", slice(None)),
    "bdd100k-2048": Frames("bdd100k", slice(10), (1024, 2048)),
}
# Name → the source that it starts from, the frames whose masks it learns, its classes and its step count.
FINE_TUNED_SOURCES = {
    "medium": ("kitti", "camvid-13", "camvid11", 60),
    "good": ("kitti", "bdd100k-2048", "cityscapes19", 600),
}


@dataclass(frozen=True)
class Row:
    frames: str
    sources: tuple[str, ...]
    classes: str = "camvid11"
    settings: Mapping[str, Any] = field(default_factory=dict)
    base_row: str | None = None
    """The row with the same frames and sources, whose first predictions are reused."""


_IDDA = ("idda-town12", "idda-town3")
_STRONG = ("camvid", "idda-town12", "kitti")
_NO_REFINEMENT = {"rounds": 0}
_SHORT = _NO_REFINEMENT | {"distil": {"steps": 300}}
_OVERCLEANED = _SHORT | {"guide": {"strength": 3}}
ROWS = {
    "strong": Row("camvid", _STRONG),
    "full-size": Row("bdd100k-2048", ("good", *_IDDA), "cityscapes19"),
    "bdd100k": Row("bdd100k", (*_IDDA, "kitti", "camvid"), "cityscapes19"),
    "weak": Row("camvid-74", (*_IDDA, "kitti"), settings=_SHORT),
    "weak-undertrained": Row(
        "camvid-74", (*_IDDA, "kitti"), "camvid11", _SHORT | {"distil": {"steps": 12}}, "weak"
    ),
    "weak-briefly-trained": Row(
        "camvid-74", (*_IDDA, "kitti"), "camvid11", _SHORT | {"distil": {"steps": 60}}, "weak"
    ),
    "single-weak": Row("camvid-74", ("kitti",), settings=_SHORT, base_row="weak"),
    "medium": Row("camvid-74", (*_IDDA, "medium"), settings=_SHORT),
    "strong-74": Row("camvid-74", _STRONG, settings=_SHORT),
    "single-strong": Row("camvid-74", ("camvid",), settings=_SHORT, base_row="strong-74"),
    "strong-undertrained": Row(
        "camvid-74", _STRONG, "camvid11", _SHORT | {"distil": {"steps": 60}}, "strong-74"
    ),
    "strong-overcleaned": Row("camvid-74", _STRONG, "camvid11", _OVERCLEANED, "strong-74"),
    "strong-outvoted": Row("camvid-74", _STRONG, "camvid11", _SHORT | {"fusion": {"trust": 0}}, "strong-74"),
    "all-fail": Row("camvid-upside-down", (*_IDDA, "kitti"), settings=_SHORT | {"fusion": {"screen": False}}),
    "kitti-19": Row("kitti-70", (*_IDDA, "camvid"), "cityscapes19", _SHORT),
    "kitti-coarse": Row("kitti-70", (*_IDDA, "camvid"), "coarse", _SHORT),
    "kitti-19-strong": Row("kitti-70", _STRONG, "cityscapes19", _SHORT),
}


@dataclass(frozen=True)
class Bench:
    streets: Path
    directory: Path
    device: Device

    def write_frames(self, name: str) -> LabelledDataset:
        frames = FRAMES[name]
        split = self.directory / "frames" / name / "train"
        dataset = LabelledDataset(split / "images", split / "labels", _ENCODINGS[frames.dataset])
        if split.exists():
            return dataset
        original = self.streets / frames.dataset / "train"
        for pair in pair_masks(original / "images", original / "labels")[frames.indices]:
            for path, resampling in zip(
                pair, (Image.Resampling.BICUBIC, Image.Resampling.NEAREST), strict=True
            ):
                output_path = split / path.parent.name / path.name
                output_path.parent.mkdir(parents=True, exist_ok=True)
                with Image.open(path) as image:
                    if frames.size:
                        image.resize(frames.size[::-1], resampling).save(output_path, quality=95)
                    elif frames.upside_down:
                        image.transpose(Image.Transpose.FLIP_TOP_BOTTOM).save(output_path, quality=95)
                    else:
                        shutil.copyfile(path, output_path)
        return dataset

    def get_source_file(self, name: str) -> Path:
        if name not in FINE_TUNED_SOURCES:
            return self.streets / "sources" / f"{name}.toml"
        base_name, frames_name, classes_name, step_count = FINE_TUNED_SOURCES[name]
        return write_fine_tuned_source(
            self.get_source_file(base_name),
            self.write_frames(frames_name),
            _CLASS_SETS[classes_name],
            step_count,
            self.directory / "sources" / name,
            self.device,
        )

    def score_source(self, row: Row, name: str, scale: float) -> dict[str, float | None]:
        """Return the source's IoU by class, at the input scale `scale`."""
        cache_file = self.directory / "scores" / f"{row.frames} {row.classes} {name} {scale}.json"
        if not cache_file.exists():
            dataset = self.write_frames(row.frames)
            classes = _CLASS_SETS[row.classes]
            predictor = ucda.load_model(self.get_source_file(name), classes=classes, device=self.device.name)
            if scale != 1:
                with Image.open(dataset.pairs[0][0]) as image:
                    changes = {"height": round(scale * image.height)}
                assert isinstance(predictor.model, torch.nn.Module)
                predictor.model.preprocessing = predictor.model.preprocessing.model_copy(update=changes)
            score = ucda.evaluate_model(
                predictor,
                images=dataset.images,
                labels=dataset.labels,
                encoding=dataset.encoding,
                classes=classes,
            )
            write_json(cache_file, score.iou)
        return dict(json.loads(cache_file.read_text()))

    def measure_row(self, row_name: str, variant: str, variant_settings: Mapping[str, Any]) -> None:
        row = ROWS[row_name]
        dataset = self.write_frames(row.frames)
        source_files = [self.get_source_file(name) for name in row.sources]
        task = Task(row_name, dataset.images.parents[1], dataset.encoding, source_files)
        experiment = Experiment(task, self.directory, self.device, _CLASS_SETS[row.classes])
        base_directory = self.directory / f"{row.base_row or row_name} default"
        base_run = StoredRun.open(base_directory) if (base_directory / "summary.json").exists() else None
        run = experiment.run_adaptation(
            f"{row_name} {variant}", merge_tables(row.settings, variant_settings), base_run
        )
        summary = read_summary(run)
        # The better of the frames' own scale and the selected one, so that a wrong selection is not hidden.
        source_ious = [
            max(
                (self.score_source(row, name, scale) for scale in {1.0, summary.owners[name].scale}),
                key=compute_mean_iou,
            )
            for name in row.sources
        ]
        best_miou = max(map(compute_mean_iou, source_ious))
        label_miou = experiment.score_pseudo_labels(run, summary.health.round).compute_miou()
        student = experiment.score_on_own_frames(run)
        print(
            f"{row_name:<21} best source {best_miou:4.1f}, pseudo-labels {label_miou - best_miou:+5.1f}, "
            f"student {student.miou - best_miou:+5.1f}; {summary.seconds:.0f} s; "
            f"{summary.quality_check.status} {summary.quality_check.regressed_classes}"
        )
        comparisons = []
        for class_name, iou in student.iou.items():
            best_iou = max(ious[class_name] or 0 for ious in source_ious)
            if iou is not None:
                is_regressed = best_iou >= MIN_SOURCE_IOU and iou < MIN_RETAINED_FRACTION * best_iou
                comparisons.append(
                    f"{class_name} {iou:.0f}/{best_iou:.0f}{' REGRESSED' if is_regressed else ''}"
                )
        print(f"    student/best source: {', '.join(comparisons)}", flush=True)


@configure_logging()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("streets", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rows", choices=ROWS, nargs="+", default=list(ROWS))
    parser.add_argument("--variant", default="default", help="A name for the runs with --config.")
    parser.add_argument("--config", type=Path, help="Settings that are merged over each row's.")
    arguments = parser.parse_args()
    configure_model_process()
    bench = Bench(arguments.streets, arguments.out, select_device())
    for row_name in arguments.rows:
        bench.measure_row(
            row_name, arguments.variant, read_toml(arguments.config) if arguments.config else {}
        )


if __name__ == "__main__":
    main()
