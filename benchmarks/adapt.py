"""The accuracy, time, memory and traffic of `ucda adapt`, run as a subprocess.

python -m benchmarks.adapt STREETS --out DIR [--task NAME] [--classes NAME] [other options of `ucda adapt`]
"""

import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.end_to_end import compute_traffic_savings
from benchmarks.experiment import evaluate_on_split, list_refined_sources
from benchmarks.tasks import Task, create_task_parser, list_tasks
from ucda.common.models.device import Device, select_device
from ucda.common.process import configure_logging
from ucda.server.run.stored_run import StoredRun


def measure_adapt_command(
    task: Task, run_directory: Path, classes: str, adapt_options: Sequence[str], device: Device
) -> None:
    """`device` is only for scoring. The subprocess selects its own."""
    command = [sys.executable, "-m", "ucda", "adapt", "--images", str(task.directory / "train" / "images")]
    command += ["--classes", classes, "--out", str(run_directory), *adapt_options]
    for path in task.source_files:
        command += ["--source", str(path)]
    start_time = time.monotonic()
    _, wait_status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    if wait_status:
        sys.exit(f"{task.name}: `ucda adapt` exited with code {os.waitstatus_to_exitcode(wait_status)}.")
    print(f"{task.name}: {time.monotonic() - start_time:.0f} s, peak {usage.ru_maxrss / 2**20:.1f} GiB")

    run = StoredRun.open(run_directory)
    byte_count, compression_ratio = compute_traffic_savings(run)
    print(f"  logits and supervision: {byte_count / 1e6:.1f} MB, {compression_ratio:.0f}× fewer than float32")

    refined_files = list_refined_sources(run)
    row_names = [path.stem for path in task.source_files]
    row_names += [f"{path.parents[2].name}, refined" for path in refined_files]
    row_names.append("student")
    model_paths = [*task.source_files, *refined_files, run_directory]
    scores = evaluate_on_split(model_paths, task, "test", run.manifest.classes, device)
    for row_name, score in zip(row_names, scores, strict=True):
        print(f"  {row_name:<24} {score.miou:5.2f}", flush=True)
    print(f"  student by class: {scores[-1].iou}", flush=True)


@configure_logging()
def main() -> None:
    parser = create_task_parser(__doc__)
    parser.allow_abbrev = False
    parser.add_argument("--classes", default="camvid11")
    arguments, adapt_options = parser.parse_known_args()
    device = select_device()
    for task in list_tasks(arguments.streets, arguments.task):
        measure_adapt_command(task, arguments.out / task.name, arguments.classes, adapt_options, device)


if __name__ == "__main__":
    main()
