"""The default recipe's accuracy table. Repeating the command resumes it.

python -m benchmarks.accuracy STREETS --out DIR [--task NAME] [--seeds 0 1 2] [--rows ROW ...] [--split test]
"""

import resource
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import mean
from typing import Any

from PIL import Image

from benchmarks.experiment import Experiment, list_refined_sources, read_summary
from benchmarks.tasks import create_task_parser, list_tasks
from ucda.common.data.image_files import find_images
from ucda.common.models.device import select_device
from ucda.common.process import configure_logging, configure_model_process
from ucda.server.run.stored_run import StoredRun

ROW_NAMES = ["default", "no-refinement", "resnet18", "paper", "enlarged", "few-sent", "few-sent-and-spare"]
_UPSCALE_FACTOR = 3


def _run_variant(experiment: Experiment, seed: int, row_name: str) -> StoredRun:
    run_name = f"{row_name}-{seed}"
    settings: dict[str, Any] = {"seed": seed}
    if row_name.startswith("few-sent"):
        settings |= {"rounds": 0, "max_images": 40}
        if row_name == "few-sent":
            settings["student_images"] = 0
        return experiment.run_adaptation(run_name, settings)
    default_run = experiment.run_default_recipe(seed)
    if row_name == "paper":
        # The default run's student and schedule, so that only the supervision differs.
        settings |= default_run.manifest.settings.model_dump(include={"student", "distil"}, exclude_none=True)
        return experiment.run_adaptation(run_name, settings | {"recipe": "paper"})
    if row_name == "no-refinement":
        settings["rounds"] = 0
    else:
        settings["student"] = {"backbone": row_name}
    return experiment.run_adaptation(run_name, settings, default_run, reused_stages="rounds")


def measure_rows(experiment: Experiment, seed: int, row_names: Sequence[str], split: str) -> dict[str, float]:
    """Return row name → mIoU. The "default" row adds rows for each source."""
    print(f"{experiment.task.name}, seed {seed}")
    mious: dict[str, float] = {}
    for row_name in row_names:
        if row_name == "default":
            run = experiment.run_default_recipe(seed)
            peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            print(f"  {read_summary(run).seconds:.0f} s, peak {peak_gib:.1f} GiB")
            mious |= _compare_with_sources(experiment, run, split)
        elif row_name == "enlarged":
            upscaled_experiment = _create_upscaled_experiment(experiment, split)
            run = upscaled_experiment.run_default_recipe(seed)
            mious[row_name] = upscaled_experiment.score_student(run, split).miou
            summary = read_summary(run)
            scales = {name: owner.scale for name, owner in summary.owners.items()}
            print(f"  enlarged: {summary.seconds:.0f} s, scales {scales}")
        else:
            mious[row_name] = experiment.score_student(_run_variant(experiment, seed, row_name), split).miou
        print(f"  {row_name}: {mious[row_name]:.2f}", flush=True)
    return mious


def _compare_with_sources(experiment: Experiment, run: StoredRun, split: str) -> dict[str, float]:
    """Print each class's IoU, and return the mIoU of the student and of each original and refined source."""
    source_files = experiment.task.source_files
    student_score = experiment.score_student(run, split)
    source_scores = experiment.score_models(source_files, split)
    refined_scores = experiment.score_models(list_refined_sources(run), split)
    for class_name, iou in student_score.iou.items():
        student_iou = iou or 0
        best_source_iou = max(score.iou[class_name] or 0 for score in source_scores)
        warning = "  under three quarters" if best_source_iou > max(10, student_iou / 0.75) else ""
        print(f"  {class_name:<14} {student_iou:5.1f}; best source {best_source_iou:5.1f}{warning}")
    mious = {"default": student_score.miou}
    for path, source_score, refined_score in zip(source_files, source_scores, refined_scores, strict=True):
        mious[path.stem] = source_score.miou
        mious[f"{path.stem}, refined"] = refined_score.miou
    return mious


def _create_upscaled_experiment(experiment: Experiment, split: str) -> Experiment:
    """Write upscaled copies of the train images and of `split`, and return an experiment on them."""
    task = experiment.task
    directory = experiment.directory / "enlarged"
    upscaled_task = replace(task, directory=directory / "data")
    resampling_by_subdirectory = {
        "train/images": Image.Resampling.BICUBIC,
        f"{split}/images": Image.Resampling.BICUBIC,
        f"{split}/labels": Image.Resampling.NEAREST,
    }
    for subdirectory, resampling in resampling_by_subdirectory.items():
        output_directory = upscaled_task.directory / subdirectory
        output_directory.mkdir(parents=True, exist_ok=True)
        for name in find_images(task.directory / subdirectory):
            with Image.open(task.directory / subdirectory / name) as image:
                size = (_UPSCALE_FACTOR * image.width, _UPSCALE_FACTOR * image.height)
                image.resize(size, resampling).save(output_directory / name, quality=95)
    return Experiment(upscaled_task, directory, experiment.device)


@configure_logging()
def main() -> None:
    parser = create_task_parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rows", choices=ROW_NAMES, nargs="+", default=ROW_NAMES)
    parser.add_argument("--split", default="test")
    arguments = parser.parse_args()
    configure_model_process()
    device = select_device()
    for task in list_tasks(arguments.streets, arguments.task):
        experiment = Experiment(task, arguments.out / task.name, device)
        mious_by_row = defaultdict(list)
        for seed in arguments.seeds:
            for row_name, miou in measure_rows(experiment, seed, arguments.rows, arguments.split).items():
                mious_by_row[row_name].append(miou)
        for row_name, mious in mious_by_row.items():
            rounded_mious = [round(miou, 2) for miou in mious]
            print(f"{task.name:<10} {row_name:<24} {mean(mious):5.2f}  {rounded_mious}", flush=True)


if __name__ == "__main__":
    main()
