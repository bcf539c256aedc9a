"""The `paper` recipe against a plain PyTorch script with the same models, steps, crops and optimisers."""

import time
from functools import partial
from math import ceil, prod
from pathlib import Path

import torch

from benchmarks import plain
from benchmarks.experiment import CLASSES, Experiment, read_summary
from benchmarks.tasks import Task, list_tasks
from benchmarks.timing import start_subprocess_timer
from ucda import run_adaptation  # not `ucda.run_adaptation`, whose lazy import would be timed
from ucda.clients.source_file import Source
from ucda.common.data.images import get_image_size, read_image
from ucda.common.data.labelled_dataset import read_pair
from ucda.common.data.mask_reader import MaskReader
from ucda.common.data.pairing import pair_masks
from ucda.common.models.device import Device
from ucda.server.method.confusion import ConfusionMatrix
from ucda.server.run.recipe import Workload, resolve_settings
from ucda.server.run.stored_run import StoredRun
from ucda.server.stages.model_factory import create_student


def measure_paper_recipe(
    streets_directory: Path, scratch_directory: Path, step_fraction: float, device: Device
) -> None:
    """Run on all frames of to-camvid, with `step_fraction` of the recipe's training steps."""
    (task,) = list_tasks(streets_directory, "to-camvid")
    image_directory = task.directory / "train" / "images"
    frame_sizes = [get_image_size(read_image(path)) for path in image_directory.iterdir()]
    defaults = resolve_settings({"recipe": "paper"}, Workload(device.kind, frame_sizes), "benchmark")
    refine_steps = ceil(step_fraction * defaults.refine.steps)
    distil_steps = ceil(step_fraction * defaults.distil.steps)
    run_directory = scratch_directory / "run"

    start_time = time.perf_counter()
    run_adaptation(
        image_directory,
        classes=CLASSES,
        output_directory=run_directory,
        sources=task.source_files,
        settings={"recipe": "paper", "refine": {"steps": refine_steps}, "distil": {"steps": distil_steps}},
        device=device.name,
    )
    ucda_seconds = time.perf_counter() - start_time
    run = StoredRun.open(run_directory)
    miou = Experiment(task, scratch_directory, device).score_student(run, "test").miou
    title = f"paper recipe, {read_summary(run).images} images, {refine_steps} + {distil_steps} steps"
    print(f"{title}: ucda {ucda_seconds:.0f} s, {miou:.2f} mIoU", flush=True)
    _, compression_ratio = compute_traffic_savings(run)
    print(f"  logits and supervision: {compression_ratio:.0f}× fewer bytes than float32", flush=True)

    for use_autocast in (True, False):
        baseline = partial(_run_baseline, task, run_directory, device.torch_device, use_autocast)
        with start_subprocess_timer(baseline) as timer:
            seconds, miou = timer().result
        precision = "autocast" if use_autocast else "float32"
        speedup = seconds / ucda_seconds
        print(f"  plain {precision} {seconds:.0f} s, {miou:.2f} mIoU: {speedup:.1f}×", flush=True)


def _run_baseline(
    task: Task, run_directory: Path, device: torch.device, use_autocast: bool
) -> tuple[float, float]:
    """Run the plain script with the settings of the run in `run_directory`. Return its seconds and mIoU."""
    manifest = StoredRun.open(run_directory).manifest
    torch.manual_seed(0)
    start_time = time.perf_counter()
    sources = []
    for source in map(Source.read, task.source_files):
        model = source.load_model()
        sources.append(plain.Model(model.net, device, use_autocast, source.match_classes(model, CLASSES)))
    student_net = create_student(manifest, run_directory, range(len(CLASSES))).net
    student = plain.Model(student_net, device, use_autocast)
    image_paths = sorted((task.directory / "train" / "images").iterdir())
    plain.run_adaptation(sources, student, image_paths, manifest.settings)
    seconds = time.perf_counter() - start_time
    return seconds, _compute_test_miou(student, task)


def compute_traffic_savings(run: StoredRun) -> tuple[int, float]:
    """Return the bytes of logits and supervision, and their compression ratio to float32 at image size.

    The baseline is conservative: it counts one array for each supervision, although that has two.
    """
    traffic_by_owner = run.state.traffic
    byte_count = 0
    for traffic in traffic_by_owner.values():
        byte_count += traffic["predict"].up
        if "put_supervision" in traffic:
            byte_count += traffic["put_supervision"].down
    manifest = run.manifest
    bytes_per_transfer = torch.float32.itemsize * len(manifest.classes) * sum(map(prod, manifest.sent_sizes))
    transfer_count = len(traffic_by_owner) * (2 * manifest.settings.rounds + 1)
    return byte_count, bytes_per_transfer * transfer_count / byte_count


@torch.no_grad()
def _compute_test_miou(model: plain.Model, task: Task) -> float:
    confusion = ConfusionMatrix(CLASSES)
    mask_reader = MaskReader.create(task.encoding, CLASSES)
    for pair in pair_masks(task.directory / "test" / "images", task.directory / "test" / "labels"):
        image, mask = read_pair(*pair, mask_reader)
        logits = model(plain.preprocess_image(image)[None].to(model.device))[0]
        confusion.add(mask, logits.max(0).indices.cpu())
    return confusion.compute_miou()
