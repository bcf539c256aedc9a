"""A deployment on loopback against local simulation, and ucda's node against a stock Flower SuperNode.

python -m benchmarks.deployment STREETS --out DIR [--only run|latency] [other options of `ucda adapt`]
"""

import argparse
import sys
from collections.abc import Sequence
from contextlib import chdir
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.tasks import Task, build_source_options, list_tasks
from benchmarks.timing import time_commands
from tests.support.constants import STUDENT_WEIGHTS
from tests.support.deployment import FEDERATION_OPTIONS, Deployment
from tests.support.files import read_audit_log
from ucda.common.process import configure_logging, configure_model_process

_ROUND_TRIP_COUNT = 12


def start_all_services(deployment: Deployment, source_files: Sequence[Path]) -> None:
    for path in source_files:
        deployment.add_owner(path.stem, path)
        deployment.start_node(path.stem)
    deployment.start_federation()
    deployment.wait_until_healthy(*(path.stem for path in source_files))


def compare_with_simulation(
    directory: Path, source_files: Sequence[Path], adapt_options: Sequence[object]
) -> None:
    """Time both in alternating slices. The deployment's services are paused during the simulation's."""
    owner_options = {"deployment": FEDERATION_OPTIONS, "simulation": build_source_options(source_files)}
    adapt = [sys.executable, "-m", "ucda", "adapt", *adapt_options]
    directory.mkdir(parents=True)
    with Deployment(directory) as deployment, chdir(directory):
        start_all_services(deployment, source_files)
        deployment_seconds, simulation_seconds = time_commands(
            *([*adapt, "--out", mode, *options] for mode, options in owner_options.items()),
            expected_ratio=0.8,
            services=list(deployment.processes.values()),
        )
    distinct_weights = {(directory / mode / STUDENT_WEIGHTS).read_bytes() for mode in owner_options}
    print(
        f"Equal weights: {len(distinct_weights) == 1}. "
        f"Deployment {deployment_seconds:.0f} s, simulation {simulation_seconds:.0f} s: "
        f"{deployment_seconds / simulation_seconds:.2f}× as long.",
        flush=True,
    )


def measure_round_trip(task: Task, directory: Path) -> None:
    """Each request trains one step on one tiny crop, so the interval between requests is the round trip."""
    image_path = min((task.directory / "train" / "images").iterdir())
    (directory / "frame").mkdir()
    (directory / "frame" / image_path.name).symlink_to(image_path)
    request_count = _ROUND_TRIP_COUNT + 1
    settings = {
        "checkpoint_steps": 1,
        "refine": {"steps": request_count, "batch_size": 1, "crop": [32, 32]},
        "student": {"enabled": False},
    }
    seconds_by_kind = {}
    with Deployment(directory) as deployment:
        deployment.add_owner("owner", task.source_files[1])
        deployment.start_federation()
        for node_kind in ("ucda", "stock"):
            if node_kind == "ucda":
                deployment.start_node("owner")
            else:
                deployment.start_stock_node("owner")
            deployment.run_adaptation(node_kind, "frame", settings)
            deployment.stop_process("owner")
            entries = read_audit_log(deployment.get_node("owner").state_directory)
            timestamps = [
                datetime.fromisoformat(entry["time"]) for entry in entries if entry["request"] == "refine"
            ]
            seconds_by_kind[node_kind] = median(
                (later - earlier).total_seconds() for earlier, later in pairwise(timestamps[-request_count:])
            )
            print(f"{node_kind} node: median round trip {seconds_by_kind[node_kind]:.2f} s", flush=True)
    print(f"{seconds_by_kind['stock'] / seconds_by_kind['ucda']:.1f}× faster")


@configure_logging()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("streets", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", choices=["run", "latency"])
    arguments, adapt_options = parser.parse_known_args()
    configure_model_process()  # the stock SuperNode inherits GOMP_SPINCOUNT, which ucda's node also has
    (task,) = list_tasks(arguments.streets.resolve(), "to-camvid")
    output_directory = arguments.out.resolve()
    if arguments.only != "run":
        (output_directory / "latency").mkdir(parents=True)
        measure_round_trip(task, output_directory / "latency")
    if arguments.only != "latency":
        options = ["--images", task.directory / "train" / "images", "--classes", "camvid11", *adapt_options]
        compare_with_simulation(output_directory / "run", task.source_files, options)


if __name__ == "__main__":
    main()
