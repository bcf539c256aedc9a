"""The accuracy after fine-tuning the default run on a few labels. Repeating the command resumes it.

Every run derives from the default run of the first seed; the --out of benchmarks.accuracy can be given to
reuse it. The masks of the selected images come from the train split.

python -m benchmarks.few_labels STREETS --out DIR [--task NAME] [--budgets 3 6 12 24] [--seeds 0 1 2]
    [--draws 5] [--steps N] [--rows ROW ...] [--split test]
"""

import argparse
import resource
import time
from collections.abc import Sequence
from statistics import mean, stdev
from typing import Any

import torch
from safetensors.torch import load_file, save_file

import ucda
from benchmarks.experiment import Experiment, read_summary
from benchmarks.tasks import create_task_parser, list_tasks
from ucda.api.select import embed_run_images
from ucda.common.config import merge_tables
from ucda.common.models.device import select_device
from ucda.common.process import configure_logging, configure_model_process
from ucda.server.method.selection import CandidatePool, rank_images
from ucda.server.run.stored_run import StoredRun

ROW_NAMES = ["coverage", "alone", "rdkc", "random", "all", "ranking-speed"]
# The "alone" row trains a new head on the labels, without the federation's weights or pseudo-labels.
LABELS_ONLY = {
    "labels": {"warm_start": False, "opening": 1, "fill": False},
    "tune": {"freeze_batch_norm": False},
}


def load_candidate_pool(experiment: Experiment, run: StoredRun) -> CandidatePool:
    """Embed the images of `run`, or read the cached result."""
    cache_file = experiment.directory / f"{run.directory.path.name}.pool"
    if not cache_file.exists():
        predictor = ucda.load_model(run.directory.path, device=experiment.device.name)
        tensors = dict(vars(embed_run_images(run, predictor)))
        tensors["words"] = tensors.pop("word_frequencies")  # the key in existing cache files
        save_file(tensors, cache_file)
    tensors = load_file(cache_file)
    return CandidatePool(word_frequencies=tensors.pop("words"), **tensors)


def print_row(experiment: Experiment, row_name: str, runs: Sequence[StoredRun], split: str) -> None:
    mious = [round(experiment.score_student(run, split).miou, 2) for run in runs]
    deviation = f" ± {stdev(mious):.2f}" if len(mious) > 1 else ""
    seconds = read_summary(runs[0]).seconds
    print(
        f"{experiment.task.name:<10} {row_name:<16} {mean(mious):5.2f}{deviation}  {mious}  {seconds:.0f} s",
        flush=True,
    )


def measure_rows(experiment: Experiment, arguments: argparse.Namespace) -> None:
    row_names = arguments.rows
    split = arguments.split
    steps = arguments.steps
    schedule: dict[str, Any] = {"tune": {"steps": steps}, "labels": {"ema": 1 - 5 / steps}} if steps else {}
    parent_run = experiment.run_default_recipe(arguments.seeds[0])
    pool = load_candidate_pool(experiment, parent_run)

    def finetune_on_selection(budget: int, row_name: str, seed: int) -> StoredRun:
        settings = {"seed": seed} | schedule
        method = row_name
        if row_name == "alone":
            settings = merge_tables(settings, LABELS_ONLY)
            method = "coverage"
        image_ids = list(rank_images(pool, method, budget))
        run_name = f"{row_name}-{budget}-{seed}-{steps}"
        return experiment.run_finetuning(run_name, parent_run, settings, image_ids)

    def finetune_on_random_sample(budget: int, sample_seed: int) -> StoredRun:
        image_ids = list(rank_images(pool, "random", budget, seed=sample_seed))
        return experiment.run_finetuning(
            f"random-{budget}-{sample_seed}-{steps}", parent_run, schedule, image_ids
        )

    for budget in arguments.budgets:
        for row_name in ("coverage", "alone", "rdkc"):
            if row_name in row_names:
                runs = [finetune_on_selection(budget, row_name, seed) for seed in arguments.seeds]
                print_row(experiment, f"{budget}, {row_name}", runs, split)
        if "random" in row_names:
            runs = [finetune_on_random_sample(budget, seed) for seed in range(arguments.draws)]
            print_row(experiment, f"{budget}, random", runs, split)
    if "all" in row_names:
        run = experiment.run_finetuning("all", parent_run, {}, parent_run.target.ids)
        print_row(experiment, "all masks", [run], split)


def measure_ranking_speed(image_count: int = 25_000, budget: int = 400) -> None:
    pool = CandidatePool(
        embeddings=torch.nn.functional.normalize(torch.randn(image_count, 1024), dim=1),
        area=torch.randn(image_count, 19).softmax(1),
        confidence=torch.rand(image_count, 19),
        entropy=torch.rand(image_count),
        word_frequencies=torch.randn(image_count, 304).softmax(1),
    )
    for method in ("coverage", "rdkc"):
        start_time = time.perf_counter()
        rank_images(pool, method, budget)
        seconds = time.perf_counter() - start_time
        peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"{method}, {budget} of {image_count}: {seconds:.1f} s, peak {peak_gib:.2f} GiB")


@configure_logging()
def main() -> None:
    parser = create_task_parser(__doc__)
    parser.add_argument("--budgets", type=int, nargs="+", default=[3, 6, 12, 24])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--draws", type=int, default=5, help="The number of random samples for each budget.")
    parser.add_argument("--rows", choices=ROW_NAMES, nargs="+", default=ROW_NAMES)
    parser.add_argument("--steps", type=int, help="Overrides tune.steps.")
    parser.add_argument("--split", default="test")
    arguments = parser.parse_args()
    # This row comes first: its peak memory is measured with the default allocator settings.
    if "ranking-speed" in arguments.rows:
        measure_ranking_speed()
    if arguments.rows == ["ranking-speed"]:
        return
    configure_model_process()
    device = select_device()
    for task in list_tasks(arguments.streets, arguments.task):
        measure_rows(Experiment(task, arguments.out / task.name, device), arguments)


if __name__ == "__main__":
    main()
