"""The paper's Tables V, VI, VII and IX and its τ curve, under the `paper` recipe.

Repeating the command resumes it.

python -m benchmarks.paper STREETS --out DIR [--task NAME] [--config FILE] [--tables V VI VII IX tau]
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.experiment import Experiment, list_refined_sources
from benchmarks.fusion import score_fusion_rules
from benchmarks.tasks import Task, create_task_parser, list_tasks
from ucda.common.config import merge_tables
from ucda.common.models.device import select_device
from ucda.common.process import configure_logging, configure_model_process
from ucda.server.run.overrides import read_overrides
from ucda.server.run.stored_run import StoredRun

LOSS_ABLATIONS: dict[str, dict[str, Any]] = {
    "no refinement": {"rounds": 0},
    "CE": {"loss": {"positive": 0, "negative": 0}},
    "CE and POS": {"loss": {"negative": 0}},
    "CE and NEG": {"loss": {"positive": 0}},
    "CE, POS and NEG": {},
}
_DEFAULT_THRESHOLD = 0.8


@dataclass(frozen=True)
class PaperTables:
    experiment: Experiment
    settings: Mapping[str, Any]
    """The overrides that every run has."""
    all_tasks: list[Task]

    def run_variant(
        self, variant_name: str, changes: Mapping[str, Any], source_files: Sequence[Path] = ()
    ) -> StoredRun:
        """Without `changes` and with all sources, return the base run."""
        base_run = self.experiment.run_adaptation("paper whole", self.settings)
        if not changes and len(source_files) in (0, len(self.experiment.task.source_files)):
            return base_run
        return self.experiment.run_adaptation(
            f"paper {variant_name}", merge_tables(self.settings, changes), base_run, source_files=source_files
        )

    def print_row(self, row_name: str, run: StoredRun) -> None:
        owners_column = ""
        if refined_files := list_refined_sources(run):
            owner_scores = self.experiment.score_models(refined_files, "test")
            owners_column = f"refined owners {mean(score.miou for score in owner_scores):5.2f}"
        student_miou = self.experiment.score_student(run, "test").miou
        print(f"  {row_name:<34} student {student_miou:5.2f}  {owners_column}", flush=True)

    def measure_loss_terms(self) -> None:
        for row_name, changes in LOSS_ABLATIONS.items():
            self.print_row(row_name, self.run_variant(row_name, changes))

    def measure_fusion_rules(self) -> None:
        mious = score_fusion_rules(self.experiment.task, "test", self.experiment.device)
        for row_name, miou in mious.items():
            print(f"  {row_name:<42} {miou:5.2f}", flush=True)

    def measure_generalisation(self) -> None:
        """Score on every task's domain, with only the sources that were trained on none of them."""
        source_files = [
            path
            for path in self.experiment.task.source_files
            if all(path in task.source_files for task in self.all_tasks)
        ]
        run = self.run_variant(_join_source_names(source_files), {}, source_files)
        for task in self.all_tasks:
            experiment = replace(self.experiment, task=task)
            *source_scores, student_score = experiment.score_models(
                [*source_files, run.directory.path], "test"
            )
            source_mious = ", ".join(f"{score.miou:.2f}" for score in source_scores)
            print(
                f"  on {task.directory.name:<8} student {student_score.miou:5.2f}  sources {source_mious}",
                flush=True,
            )

    def measure_source_subsets(self) -> None:
        source_files = self.experiment.task.source_files
        for path, score in zip(source_files, self.experiment.score_models(source_files, "test"), strict=True):
            print(f"  {path.stem:<34} alone   {score.miou:5.2f}", flush=True)
        for source_count in range(2, len(source_files) + 1):
            for subset in combinations(source_files, source_count):
                row_name = _join_source_names(subset)
                self.print_row(row_name, self.run_variant(row_name, {}, subset))

    def measure_thresholds(self) -> None:
        for threshold in (0.5, 0.7, _DEFAULT_THRESHOLD, 0.9):
            changes = {} if threshold == _DEFAULT_THRESHOLD else {"fusion": {"threshold": threshold}}
            self.print_row(f"τ = {threshold}", self.run_variant(f"tau {threshold}", changes))


MEASUREMENTS_BY_TABLE = {
    "V": PaperTables.measure_loss_terms,
    "VI": PaperTables.measure_fusion_rules,
    "VII": PaperTables.measure_generalisation,
    "IX": PaperTables.measure_source_subsets,
    "tau": PaperTables.measure_thresholds,
}


def _join_source_names(source_files: Sequence[Path]) -> str:
    return " and ".join(path.stem for path in source_files)


@configure_logging()
def main() -> None:
    table_names = list(MEASUREMENTS_BY_TABLE)
    parser = create_task_parser(__doc__)
    parser.add_argument("--config", type=Path, help="Settings for every run, such as fewer steps.")
    parser.add_argument("--tables", choices=table_names, nargs="+", default=table_names)
    arguments = parser.parse_args()
    configure_model_process()
    device = select_device()
    settings = read_overrides(arguments.config, recipe="paper").values
    for task in list_tasks(arguments.streets, arguments.task):
        experiment = Experiment(task, arguments.out / task.name, device)
        tables = PaperTables(experiment, settings, list_tasks(arguments.streets))
        for table_name in arguments.tables:
            print(f"{task.name}, {table_name}", flush=True)
            MEASUREMENTS_BY_TABLE[table_name](tables)


if __name__ == "__main__":
    main()
