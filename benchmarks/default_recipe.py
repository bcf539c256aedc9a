"""The default recipe against a plain PyTorch script, and the commands that reuse its features."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.experiment import Experiment
from benchmarks.tasks import Task, build_source_options, create_task_parser, list_tasks
from benchmarks.timing import time_commands
from ucda import load_run
from ucda.common.models.device import Device, select_device
from ucda.common.process import configure_logging

_LABEL_COUNT = 12
_UCDA = [sys.executable, "-m", "ucda"]


def compare_with_plain_script(
    directory: Path,
    adapt_options: Sequence[object],
    source_files: Sequence[Path],
    device: Device,
    precisions: Sequence[str],
) -> tuple[float, list[Path]]:
    """Print each time. Return the seconds of the run in `directory`/run, and all model directories."""
    options = [*build_source_options(source_files), "--device", device.name]
    adapt = [*_UCDA, "adapt", *adapt_options, *options]
    # The scripts read their settings from this plan.
    time_commands([*adapt, "--dry-run", "--out", directory / "plan"])
    script = [sys.executable, "-m", "benchmarks.plain_recipe", directory / "plan", *options]
    script_directories = {precision: directory / f"plain-{precision}" for precision in precisions}
    seconds, *script_seconds = time_commands(
        [*adapt, "--out", directory / "run"],
        *([*script, "--precision", name, "--out", path] for name, path in script_directories.items()),
        expected_ratio=1.5,
    )
    run = load_run(directory / "run")
    # A stage's seconds include the other commands' slices, so only its share is meaningful.
    total = sum(stage.seconds for stage in run.summary.stages.values())
    shares = {name: stage.seconds / total for name, stage in run.summary.stages.items()}
    shares_text = ", ".join(f"{name} {share:.0%}" for name, share in shares.items() if share >= 0.01)
    print(f"default recipe, {run.summary.images} frames: ucda {seconds:.0f} s ({shares_text})")
    for precision, baseline_seconds in zip(precisions, script_seconds, strict=True):
        print(
            f"  {precision} script: {baseline_seconds:.0f} s, {baseline_seconds / seconds:.2f}×", flush=True
        )
    return seconds, [run.model_directory, *script_directories.values()]


def measure_reuse(task: Task, directory: Path, run_seconds: float) -> None:
    """Time `select`, and `adapt --from` with the run's features and without them."""
    selection_directory = directory / "chosen"
    (seconds,) = time_commands(
        [*_UCDA, "select", directory / "run", "--budget", _LABEL_COUNT, "--out", selection_directory]
    )
    print(f"select: {seconds:.0f} s, {seconds / run_seconds:.1%} of the run", flush=True)
    (directory / "masks").mkdir()
    for path in (selection_directory / "images").iterdir():
        shutil.copy(task.directory / "train" / "labels" / f"{path.stem}.png", directory / "masks")
    shutil.copytree(directory / "run", directory / "cleaned", ignore=shutil.ignore_patterns("features"))
    finetune = [*_UCDA, "adapt", "--labels", directory / "masks", "--encoding", task.encoding]
    cached_seconds, computed_seconds = time_commands(
        *(
            [*finetune, "--from", directory / name, "--out", directory / f"{name}-tuned"]
            for name in ("run", "cleaned")
        ),
        expected_ratio=2.5,
    )
    print(
        f"adapt --from with {_LABEL_COUNT} labels: {cached_seconds:.0f} s, "
        f"and {computed_seconds:.0f} s without the features: {cached_seconds / computed_seconds:.0%}",
        flush=True,
    )


@configure_logging()
def main() -> None:
    arguments = create_task_parser(__doc__).parse_args()
    device = select_device()
    for task in list_tasks(arguments.streets, arguments.task):
        experiment = Experiment(task, arguments.out / task.name, device)
        directory = experiment.directory / "speed"
        directory.mkdir(parents=True)  # an earlier run must not be resumed
        # Emulated bfloat16 is slower than float32, so it is no baseline.
        precisions = ["float32", "autocast"] if device.bfloat16 else ["float32"]
        options = ["--images", task.directory / "train" / "images", "--classes", "camvid11"]
        seconds, model_directories = compare_with_plain_script(
            directory, options, task.source_files, device, precisions
        )
        for path in model_directories:
            print(f"  {path.name}: {experiment.score_frozen_model(path, 'test').miou:.2f} mIoU", flush=True)
        measure_reuse(task, directory, seconds)


if __name__ == "__main__":
    main()
