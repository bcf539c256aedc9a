"""The real-time student against its teacher: accuracy, and the latency of their exports side by side."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import ucda
from benchmarks.experiment import CLASSES, Experiment, read_summary
from benchmarks.few_labels import load_candidate_pool
from benchmarks.tasks import create_task_parser, list_tasks
from ucda.common.data.image_files import find_images
from ucda.common.data.images import read_image
from ucda.common.models.device import select_device
from ucda.common.models.onnx_model import OnnxModel
from ucda.common.process import configure_logging, configure_model_process
from ucda.server.method.selection import rank_images
from ucda.server.run.critical_classes import resolve_critical_classes
from ucda.server.run.stored_run import StoredRun
from ucda.server.serving.export_checks import measure_latency

FRAME_SIZES = [(320, 240), (1024, 512)]
_TIMING_REPEAT_COUNT = 7


@dataclass(frozen=True)
class Measurement:
    miou: float
    latency_ms: dict[tuple[int, int], float]
    """For each (width, height)."""


def distil_and_compare(
    experiment: Experiment, teacher: StoredRun, split: str
) -> tuple[StoredRun, float, float]:
    """Return the real-time run, its mIoU and its teacher's."""
    name = teacher.directory.path.name
    student = experiment.run_finetuning(f"realtime-{name}", teacher, {"student": {"backbone": "realtime"}})
    teacher_score = experiment.score_student(teacher, split)
    student_score = experiment.score_student(student, split)
    shares = [
        f"{class_name} {(student_score.iou[class_name] or 0) / teacher_iou:.0%} of {teacher_iou:.1f}"
        for class_name in resolve_critical_classes(None, CLASSES)
        if (teacher_iou := teacher_score.iou[class_name])
    ]
    print(
        f"{experiment.task.name} {name}: {student_score.miou:.1f} mIoU against {teacher_score.miou:.1f}; "
        f"{', '.join(shares)}; {read_summary(student).seconds / 60:.1f} min",
        flush=True,
    )
    return student, student_score.miou, teacher_score.miou


def export_once(run: StoredRun, int8: bool = False) -> Path:
    path = run.directory.path.with_name(f"{run.directory.path.name}{'-int8' if int8 else ''}.onnx")
    if not path.exists():
        ucda.export_model(run.directory.path, path, int8=int8)
    return path


def measure_exports(experiment: Experiment, teacher: StoredRun, split: str) -> dict[str, Measurement]:
    student, student_miou, teacher_miou = distil_and_compare(experiment, teacher, split)
    paths = {
        "teacher": export_once(teacher),
        "real-time": export_once(student),
        "int8": export_once(student, True),
    }
    mious = [teacher_miou, student_miou, experiment.score_models([paths["int8"]], split)[0].miou]
    models = {name: OnnxModel(path, torch.device("cpu")) for name, path in paths.items()}
    image_directory = experiment.task.directory / split / "images"
    frame = read_image(image_directory / find_images(image_directory)[0])
    latencies = {
        size: measure_latency(models, frame.resize(size), _TIMING_REPEAT_COUNT) for size in FRAME_SIZES
    }
    measurements = {}
    for name, miou in zip(models, mious, strict=True):
        measurements[name] = Measurement(miou, {size: latencies[size][name] for size in FRAME_SIZES})
        timings = [
            f"{times[name]:.0f} ms at {width}×{height} ({times['teacher'] / times[name]:.1f}×)"
            for (width, height), times in latencies.items()
        ]
        print(
            f"  {name:<10} {miou:.2f} mIoU, {paths[name].stat().st_size / 10**6:.0f} MB, "
            f"{', '.join(timings)}",
            flush=True,
        )
    return measurements


def plot_accuracy_against_latency(
    measurements_by_task: dict[str, dict[str, Measurement]], path: Path
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    all_axes: Any = figure.subplots(1, len(FRAME_SIZES), sharey=True)
    for axes, size in zip(all_axes, FRAME_SIZES, strict=True):
        for task_name, measurements in measurements_by_task.items():
            points = {name: (value.latency_ms[size], value.miou) for name, value in measurements.items()}
            axes.plot(*zip(*points.values(), strict=True), "o:", label=task_name)
            for name, point in points.items():
                offset = (0, -13) if name == "int8" else (0, 7)
                axes.annotate(name, point, xytext=offset, textcoords="offset points", ha="center", fontsize=9)
        axes.set(xscale="log", xlabel=f"ONNX Runtime latency at {size[0]}×{size[1]} (ms)")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.margins(0.15)
        axes.grid(alpha=0.3, which="both")
    all_axes[0].set_ylabel("mIoU")
    all_axes[0].legend()
    figure.savefig(path, dpi=110)


@configure_logging()
def main() -> None:
    parser = create_task_parser(__doc__)
    parser.add_argument("--budgets", type=int, nargs="+", default=[0, 12], help="The teachers' label counts.")
    parser.add_argument("--split", default="test")
    parser.add_argument(
        "--plot", type=Path, help="Export and time the models without labels, and draw this file."
    )
    arguments = parser.parse_args()
    configure_model_process()
    measurements_by_task = {}
    for task in list_tasks(arguments.streets, arguments.task):
        experiment = Experiment(task, arguments.out / task.name, select_device())
        for budget in arguments.budgets:
            teacher = experiment.run_default_recipe(0)
            if budget:
                image_ids = list(rank_images(load_candidate_pool(experiment, teacher), "coverage", budget))
                teacher = experiment.run_finetuning(f"coverage-{budget}-0", teacher, {"seed": 0}, image_ids)
            if arguments.plot and not budget:
                measurements_by_task[task.name] = measure_exports(experiment, teacher, arguments.split)
            else:
                distil_and_compare(experiment, teacher, arguments.split)
    if arguments.plot:
        plot_accuracy_against_latency(measurements_by_task, arguments.plot)


if __name__ == "__main__":
    main()
