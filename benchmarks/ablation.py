"""The effect of each default-recipe component, and of each faulty source, on the first pseudo-labels.

They are scored against the train masks after the run. The --out of benchmarks.accuracy can be given to
reuse its predictions and features.

python -m benchmarks.ablation STREETS --out DIR [--task NAME] [--only parts|sources]
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import correlation
from typing import Any

import torch
from torch import nn

from benchmarks.experiment import Experiment, read_summary
from benchmarks.tasks import create_task_parser, list_tasks
from ucda.clients.source_file import Source
from ucda.common.atomic_io import write_toml
from ucda.common.config import merge_tables, read_toml
from ucda.common.models.device import select_device
from ucda.common.process import configure_logging, configure_model_process
from ucda.server.run.stored_run import StoredRun

PSEUDO_LABELS_ONLY = {"rounds": 0, "student": {"enabled": False}}


@dataclass(frozen=True)
class Ablation:
    settings: Mapping[str, Any]
    changes_predictions: bool = False
    """Whether the owners' predictions differ from the default run's, and so cannot be reused."""


ABLATIONS = {
    "no cleaning": Ablation({"guide": {"passes": 0}}),
    "one pass of cleaning": Ablation({"guide": {"passes": 1}}),
    "equal trust": Ablation({"fusion": {"trust": 0}}),
    "mean rule": Ablation({"fusion": {"rule": "mean"}}),
    "cosine rule": Ablation({"fusion": {"rule": "cosine"}}),
    "no flip": Ablation({"fusion": {"views": [{}]}}, changes_predictions=True),
    "raw logits": Ablation({"fusion": {"normalise": False}}, changes_predictions=True),
    "paper": Ablation({"recipe": "paper"}, changes_predictions=True),
}


@dataclass(frozen=True)
class SourceFault:
    corrupt_weights: Callable[[list[nn.Conv2d]], object] | None = None
    """Modifies the model's convolutions in place. The last one is the classifier."""
    reorder_classes: Callable[[list[str]], list[str]] | None = None
    source_settings: Mapping[str, Any] = field(default_factory=dict)
    """Merged over the source file."""


def _randomise_weights(layers: list[nn.Conv2d]) -> None:
    for layer in layers:
        layer.weight.normal_(0, float(layer.weight.std()))


def _set_bias_to_nan(layers: list[nn.Conv2d]) -> None:
    bias = layers[-1].bias
    assert bias is not None
    bias.fill_(torch.nan)


_SWAPPED_CLASSES = {"road": "sidewalk", "sidewalk": "road"}
SOURCE_FAULTS = {
    "constant": SourceFault(corrupt_weights=lambda layers: layers[-1].weight.zero_()),
    "random": SourceFault(corrupt_weights=_randomise_weights),
    "permuted": SourceFault(reorder_classes=lambda names: names[1:] + names[:1]),
    "two-swapped": SourceFault(
        reorder_classes=lambda names: [_SWAPPED_CLASSES.get(name, name) for name in names]
    ),
    "bgr": SourceFault(source_settings={"preprocessing": {"channels": "BGR"}}),
    "unnormalised": SourceFault(
        source_settings={"preprocessing": {"range": 255, "mean": [0, 0, 0], "std": [1, 1, 1]}}
    ),
    "nan": SourceFault(corrupt_weights=_set_bias_to_nan),
}


def measure_ablations(experiment: Experiment, default_run: StoredRun) -> None:
    for row_name, ablation in ABLATIONS.items():
        settings = merge_tables(PSEUDO_LABELS_ONLY, ablation.settings)
        base_run = None if ablation.changes_predictions else default_run
        run = experiment.run_adaptation(row_name, settings, base_run)
        print(f"  {row_name:<28} {experiment.score_pseudo_labels(run).compute_miou():5.2f}", flush=True)


def _write_faulty_source(experiment: Experiment, fault_name: str) -> Path:
    """Write a copy of the task's most accurate ResNet with that fault, and return its source file."""
    fault = SOURCE_FAULTS[fault_name]
    source = Source.read(
        next(path for path in experiment.task.source_files if not path.stem.startswith("idda"))
    )
    model = source.load_model()
    if fault.corrupt_weights:
        torch.manual_seed(0)
        with torch.no_grad():
            fault.corrupt_weights([module for module in model.modules() if isinstance(module, nn.Conv2d)])
    source_file = experiment.directory / "sources" / fault_name / "source.toml"
    source.save_model_copy(model, source_file.parent)
    changes = {**fault.source_settings, "name": f"x-{fault_name}"}
    if fault.reorder_classes:
        changes["model"] = {"classes": fault.reorder_classes(list(model.classes.classes))}
    write_toml(source_file, merge_tables(read_toml(source_file), changes))
    return source_file


def measure_faulty_sources(experiment: Experiment, default_run: StoredRun) -> None:
    faulty_files = {name: _write_faulty_source(experiment, name) for name in SOURCE_FAULTS}
    for fault_names in [*([name] for name in SOURCE_FAULTS), ["constant", "permuted"]]:
        title = " and ".join(fault_names)
        source_files = [*experiment.task.source_files, *(faulty_files[name] for name in fault_names)]
        run = experiment.run_adaptation(
            f"with {title}", PSEUDO_LABELS_ONLY, default_run, source_files=source_files
        )
        miou = experiment.score_pseudo_labels(run).compute_miou()
        owners = read_summary(run).owners
        exclusion_reasons = {name: owner.excluded for name, owner in owners.items() if owner.excluded}
        print(f"  with {title:<23} {miou:5.2f}  {exclusion_reasons}", flush=True)


def measure_health_metrics(experiment: Experiment, default_run: StoredRun) -> None:
    """Compare the summary's label-free metrics with the scores against ground truth."""
    summary = read_summary(default_run)
    class_ious = experiment.score_pseudo_labels(default_run).compute_iou()
    pairs = [(summary.health.agreement[name], iou) for name, iou in class_ious.items() if iou is not None]
    agreements, true_ious = zip(*pairs, strict=True)
    print(f"  agreement against true IoU, by class: r = {correlation(agreements, true_ious):.2f}")
    source_files = experiment.task.source_files
    for path, score in zip(source_files, experiment.score_models(source_files, "train"), strict=True):
        owner = summary.owners[path.stem]
        print(f"  {path.stem}: fit {owner.fit:.3f}, share {owner.share:.2f}, true mIoU {score.miou:.1f}")


@configure_logging()
def main() -> None:
    parser = create_task_parser(__doc__)
    parser.add_argument("--only", choices=["parts", "sources"])
    arguments = parser.parse_args()
    configure_model_process()
    device = select_device()
    for task in list_tasks(arguments.streets, arguments.task):
        experiment = Experiment(task, arguments.out / task.name, device)
        base_directory = experiment.directory / "default-0"
        base_run = StoredRun.open(base_directory) if base_directory.exists() else None
        default_run = experiment.run_adaptation("labels", PSEUDO_LABELS_ONLY, base_run)
        miou = experiment.score_pseudo_labels(default_run).compute_miou()
        print(f"{task.name}: default {miou:5.2f}", flush=True)
        if arguments.only != "sources":
            measure_ablations(experiment, default_run)
            measure_health_metrics(experiment, default_run)
        if arguments.only != "parts":
            measure_faulty_sources(experiment, default_run)


if __name__ == "__main__":
    main()
