"""A task split into two halves: continuing on the second, against one run on all frames."""

import argparse
import shutil
import time
from pathlib import Path

import ucda
from benchmarks.experiment import CLASSES, Experiment
from benchmarks.tasks import TASK_NAMES, list_tasks
from ucda.common.data.image_files import find_images
from ucda.common.models.device import select_device
from ucda.common.process import configure_logging, configure_model_process
from ucda.server.run.stored_run import StoredRun

ROW_NAMES = ["all", "first", "second"]


@configure_logging()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("streets", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--task", choices=TASK_NAMES, required=True)
    parser.add_argument("--rows", choices=ROW_NAMES, nargs="+", default=ROW_NAMES)
    parser.add_argument("--split", default="test")
    arguments = parser.parse_args()
    configure_model_process()
    (task,) = list_tasks(arguments.streets, arguments.task)
    experiment = Experiment(task, arguments.out / task.name, select_device())
    train_directory = task.directory / "train"
    names = find_images(train_directory / "images")
    names_by_row = {"all": names, "first": names[: len(names) // 2], "second": names[len(names) // 2 :]}
    for row_name in arguments.rows:
        image_directory = experiment.directory / f"frames-{row_name}"
        image_directory.mkdir(parents=True, exist_ok=True)
        for name in names_by_row[row_name]:
            shutil.copyfile(train_directory / "images" / name, image_directory / name)
        # Not `experiment.run_adaptation`, whose shared feature cache would shorten the times.
        start_time = time.process_time()
        run = ucda.run_adaptation(
            image_directory,
            classes=CLASSES,
            sources=task.source_files,
            output_directory=experiment.directory / f"half-{row_name}",
            previous_run=experiment.directory / "half-first" if row_name == "second" else None,
        )
        cpu_seconds = time.process_time() - start_time
        stored_run = StoredRun.open(run.directory)
        first_half = experiment.score_student(stored_run, "train", len(names_by_row["first"]))
        print(
            f"{row_name}: {experiment.score_student(stored_run, arguments.split).miou:.2f} mIoU, "
            f"{first_half.miou:.2f} on the first half's frames; "
            f"{run.summary.seconds:.0f} s, {cpu_seconds:.0f} s of CPU time",
            flush=True,
        )


if __name__ == "__main__":
    main()
