"""The two adaptation tasks on the street-scene data, which docs/results.md describes."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

TASK_NAMES = ["to-camvid", "to-kitti"]


@dataclass(frozen=True)
class Task:
    name: str
    directory: Path
    """The target dataset. Each of its splits has images/ and labels/."""
    encoding: str
    source_files: list[Path]


def list_tasks(streets_directory: Path, task_name: str | None = None) -> list[Task]:
    """Return the task named `task_name`, or all tasks if it is None."""

    def create_task(dataset_name: str, encoding: str, source_names: list[str]) -> Task:
        source_files = [streets_directory / "sources" / f"{name}.toml" for name in source_names]
        return Task(f"to-{dataset_name}", streets_directory / dataset_name, encoding, source_files)

    tasks = [
        create_task("camvid", "camvid11", ["idda-town12", "idda-town3", "kitti"]),
        create_task("kitti", "cityscapes-ids", ["camvid", "idda-town12", "idda-town3"]),
    ]
    return [task for task in tasks if task_name in (None, task.name)]


def build_source_options(source_files: Sequence[Path]) -> list[str]:
    return [argument for path in source_files for argument in ("--source", str(path))]


def create_task_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the arguments that every benchmark on these tasks has."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("streets", type=Path, help="The directory of the data sets and the sources.")
    parser.add_argument("--out", type=Path, required=True, help="Keeps the runs, which are not repeated.")
    parser.add_argument("--task", choices=TASK_NAMES, help="Run only this task.")
    return parser
