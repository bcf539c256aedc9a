"""How the data path scales with the image count and the owner count, on generated frames and tiny models.

python -m benchmarks.scale --out DIR [--parts local commands deployment overhead owners dashcam]
                           [--images 10 300 3000] [--height 512] [--recipe paper|default]
"""

import argparse
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

from flwr.app import Message

import ucda
from benchmarks.commands import measure_commands
from benchmarks.deployment import compare_with_simulation, start_all_services
from benchmarks.footage import CLASSES, TINY_ARCHITECTURE, write_frames, write_sources
from benchmarks.monitoring import monitor_command
from benchmarks.tasks import build_source_options
from tests.support.deployment import FEDERATION_OPTIONS, Deployment
from ucda.common.atomic_io import write_toml
from ucda.common.models.device import Device, select_device
from ucda.common.process import configure_model_process
from ucda.common.progress import logger
from ucda.server.run.stored_run import StoredRun
from ucda.simulation.local_grid import LocalGrid

PARTS = ["local", "commands", "deployment", "overhead", "owners", "dashcam"]
# The cost of a fixed step count does not depend on the image count, so training is kept short.
_SHORT_TRAINING = {"steps": 10, "batch_size": 2, "crop": [192, 256]}
SETTINGS = {
    "recipe": "paper",
    "student": TINY_ARCHITECTURE.model_dump(exclude_none=True),
    "refine": _SHORT_TRAINING,
    "distil": _SHORT_TRAINING,
}
_TINY_VIT = {"backbone": "test_vit", "pretrained": False}
# With the recipe's own value, more frames would lower the guide's resolution and hide any growth.
_GUIDE = _TINY_VIT | {"longest_side": 512, "strength": 0.02}
SETTINGS_BY_RECIPE = {
    "paper": SETTINGS,
    "default": SETTINGS | {"recipe": "default", "guide": _GUIDE, "student": _TINY_VIT | {"frozen": True}},
}
_CLASS_OPTIONS = ["--classes", "cityscapes19"]
_COMMAND_SETTINGS = {
    "tune.toml": {"tune": _SHORT_TRAINING},
    "distil.toml": {"student": {"pretrained": False}, "distil": _SHORT_TRAINING},
    "train.toml": {"model": SETTINGS["student"], "training": _SHORT_TRAINING},
}
_OWNER_PART_IMAGE_COUNT = 40
_OVERHEAD_PART_IMAGE_COUNT = 300


def get_frame_directory(output_directory: Path, frame_count: int) -> Path:
    return output_directory / f"frames-{frame_count}"


def find_cost_estimate(log: str) -> str:
    return next(line for line in log.splitlines() if line.startswith("Expect"))


def measure_disk_gb(directory: Path) -> float:
    return sum(path.stat().st_size for path in directory.rglob("*")) / 1e9


def format_disk_and_traffic(run_directory: Path) -> str:
    owners = ucda.load_run(run_directory).summary.owners.values()
    traffic_gb = sum(owner.bytes_up + owner.bytes_down for owner in owners) / 1e9
    return f"{measure_disk_gb(run_directory):.2f} GB on disk after {traffic_gb:.2f} GB of traffic"


def measure_image_scaling(
    output_directory: Path, part: str, source_files: Sequence[Path], image_counts: Sequence[int], recipe: str
) -> None:
    """Run `ucda adapt` for each of `image_counts`. `part` is "local" or "deployment"."""
    directory = output_directory / part
    directory.mkdir()
    write_toml(directory / "settings.toml", SETTINGS_BY_RECIPE[recipe])
    metrics_by_run = []
    with Deployment(directory) as deployment:
        options = [*_CLASS_OPTIONS, "--config", "settings.toml"]
        if part == "deployment":
            options += FEDERATION_OPTIONS
            start_all_services(deployment, source_files)
        else:
            options += build_source_options(source_files)
        for image_count in image_counts:
            run_name = f"run-{image_count}"
            image_directory = get_frame_directory(output_directory, image_count)
            image_options = ["--images", image_directory, "--max-images", image_count]
            command = deployment.start_ucda(run_name, "adapt", "--out", run_name, *image_options, *options)
            seconds, peak_mib = monitor_command(command)
            metrics_by_run.append(peak_mib | Counter({"ms an image": round(1000 * seconds / image_count)}))
            print(f"{part}, {image_count} images. {find_cost_estimate(deployment.read_log(run_name))}")
            print(
                f"  It left {format_disk_and_traffic(directory / run_name)}, "
                f"and took {seconds:.0f} s and {peak_mib['command']} MiB.",
                flush=True,
            )
    for metric_name, value in metrics_by_run[-1].items():
        previous_value = metrics_by_run[-2][metric_name]
        growth = f"{previous_value} → {value}, {value / previous_value:.2f}×"
        print(f"{part}, {image_counts[-2]} → {image_counts[-1]} images, {metric_name}: {growth}", flush=True)


def measure_deployment_overhead(output_directory: Path, source_files: Sequence[Path], recipe: str) -> None:
    settings_file = output_directory / "overhead.toml"
    write_toml(settings_file, SETTINGS_BY_RECIPE[recipe])
    options = ["--images", get_frame_directory(output_directory, _OVERHEAD_PART_IMAGE_COUNT), *_CLASS_OPTIONS]
    compare_with_simulation(
        output_directory / "overhead", source_files, [*options, "--config", settings_file]
    )


def measure_owner_scaling(output_directory: Path, source_files: Sequence[Path], device: Device) -> None:
    """The coordinator's time is that of all stages, minus the time in the owners' message handlers."""
    image_count = _OWNER_PART_IMAGE_COUNT
    deliver_message = LocalGrid.deliver_message
    handler_seconds: list[float] = []

    def time_delivery(grid: LocalGrid, message: Message) -> Message:
        start_time = time.perf_counter()
        reply = deliver_message(grid, message)
        handler_seconds.append(time.perf_counter() - start_time)
        return reply

    for owner_count in (2, len(source_files)):
        handler_seconds.clear()
        with patch.object(LocalGrid, "deliver_message", time_delivery):
            run = ucda.run_adaptation(
                get_frame_directory(output_directory, image_count),
                classes=CLASSES,
                output_directory=output_directory / f"owners-{owner_count}",
                sources=source_files[:owner_count],
                settings=SETTINGS,
                device=device.name,
            )
        stage_seconds = sum(stage.seconds for stage in run.summary.stages.values())
        seconds_per_owner = (stage_seconds - sum(handler_seconds)) / owner_count
        print(
            f"{owner_count} owners, {image_count} images: "
            f"the coordinator takes {seconds_per_owner:.1f} s for each",
            flush=True,
        )


def measure_dashcam_ingestion(output_directory: Path, source_files: Sequence[Path], frame_count: int) -> None:
    """Time `ucda adapt --dry-run` on 1920×1080 frames, with the default settings for a GPU."""
    directory = output_directory / "dashcam"
    directory.mkdir()
    write_frames(directory / "frames", frame_count, (1080, 1920), duplicate_interval=10)
    write_toml(directory / "settings.toml", {"budget": "cuda"})
    options = ["--images", "frames", *_CLASS_OPTIONS, "--config", "settings.toml", "--dry-run"]
    options += build_source_options(source_files)
    with Deployment(directory) as deployment:
        seconds, peak_mib = monitor_command(deployment.start_ucda("plan", "adapt", "--out", "run", *options))
        cost_estimate = find_cost_estimate(deployment.read_log("plan"))
    manifest = StoredRun.open(directory / "run").manifest
    print(
        f"{frame_count} frames of 1920×1080: {frame_count - manifest.held_back} to send, "
        f"{manifest.spare} spare, {manifest.held_back - manifest.spare} near-duplicates"
    )
    disk_gb = measure_disk_gb(directory / "run")
    print(
        f"  {seconds:.0f} s, peak {peak_mib['command']} MiB, {disk_gb:.1f} GB so far. {cost_estimate}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--parts", choices=PARTS, nargs="+", default=PARTS)
    parser.add_argument(
        "--images", type=int, nargs="+", default=[10, 300, 3000], help="At least two image counts."
    )
    parser.add_argument("--height", type=int, default=512, help="The frames are twice as wide.")
    parser.add_argument("--recipe", choices=SETTINGS_BY_RECIPE, default="paper")
    parser.add_argument("--dashcam", type=int, default=20_000, help="The frame count of the dashcam part.")
    arguments = parser.parse_args()
    logger.disabled = True
    configure_model_process()
    device = select_device()
    output_directory = arguments.out.resolve()
    source_files = sorted(output_directory.glob("owner-*.toml"))
    if not source_files:
        source_files = write_sources(output_directory, 10, device)
    part_counts = {"owners": _OWNER_PART_IMAGE_COUNT, "overhead": _OVERHEAD_PART_IMAGE_COUNT}
    for frame_count in [*arguments.images, *filter(None, map(part_counts.get, arguments.parts))]:
        if not (directory := get_frame_directory(output_directory, frame_count)).exists():
            write_frames(directory, frame_count, (arguments.height, 2 * arguments.height))
    for part in arguments.parts:
        match part:
            case "local" | "deployment":
                measure_image_scaling(
                    output_directory, part, source_files[:2], arguments.images, arguments.recipe
                )
            case "commands":
                for image_count in arguments.images:
                    measure_commands(
                        output_directory / f"commands-{image_count}",
                        output_directory / "local" / f"run-{image_count}",
                        get_frame_directory(output_directory, image_count),
                        source_files[0],
                        _COMMAND_SETTINGS | {"adapt.toml": SETTINGS_BY_RECIPE[arguments.recipe]},
                    )
            case "overhead":
                measure_deployment_overhead(output_directory, source_files[:2], arguments.recipe)
            case "owners":
                measure_owner_scaling(output_directory, source_files, device)
            case "dashcam":
                measure_dashcam_ingestion(output_directory, source_files[:3], arguments.dashcam)


if __name__ == "__main__":
    main()
