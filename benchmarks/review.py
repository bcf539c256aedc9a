"""Simulated reviews: how often their intervals hold the true mIoU, and what their answers teach."""

from collections.abc import Sequence

import numpy as np

import ucda
from benchmarks.experiment import Experiment, read_summary
from benchmarks.tasks import create_task_parser, list_tasks
from ucda.common.models.device import select_device
from ucda.common.process import configure_logging, configure_model_process
from ucda.server.method.intervals import Estimate
from ucda.server.review.oracle import Oracle
from ucda.server.review.questions import QuestionSampler
from ucda.server.review.scoring import AnswerScorer
from ucda.server.run.answers import Answer, write_answers
from ucda.server.run.stored_run import StoredRun

_ANSWER_COUNT = 1000
_REVIEW_COUNT = 100
_ERROR_RATE = 0.03


def add_wrong_answers(
    answers: Sequence[Answer], class_names: Sequence[str], rng: np.random.Generator
) -> list[Answer]:
    """Replace some answers with a uniformly drawn other class."""
    return [
        answer.build_answer(str(rng.choice([name for name in class_names if name != answer.class_name])))
        if rng.random() < _ERROR_RATE
        else answer
        for answer in answers
    ]


def print_coverage(title: str, estimates: Sequence[Estimate], true_miou: float) -> None:
    lows, highs = np.array([estimate.interval for estimate in estimates]).T
    errors = np.array([estimate.miou for estimate in estimates]) - true_miou
    widths = highs - lows
    print(
        f"{title}: true {true_miou:.1f}; error {errors.mean():+.1f} ± {errors.std():.1f}; "
        f"held by {((lows <= true_miou) & (true_miou <= highs)).sum()} of {len(estimates)}; "
        f"width {widths.mean():.1f}, at most {widths.max():.1f}, over 10 in {(widths > 10).sum()}",
        flush=True,
    )


def measure_coverage(experiment: Experiment, run: StoredRun, seed: int) -> None:
    """The true values are those of `evaluate`, for the sources at the run's scales."""
    task = experiment.task
    summary = read_summary(run)
    sampler = QuestionSampler(run, summary)
    scorer = AnswerScorer(run, sampler, experiment.device)
    oracle = Oracle(run.target, sampler.image_ids, task.directory / "train" / "labels", task.encoding)
    rng = np.random.default_rng(seed)
    # Drawing all reviews at once reads and predicts each frame once.
    answers = oracle.answer_questions(sampler.draw_questions(rng, _REVIEW_COUNT * _ANSWER_COUNT, set()))
    scorer.predict_pixels(answers)
    true_mious = {"student": experiment.score_on_own_frames(run).miou}
    for path in task.source_files:
        true_mious[path.stem] = ucda.evaluate_model(
            path,
            images=task.directory / "train" / "images",
            labels=task.directory / "train" / "labels",
            encoding=task.encoding,
            classes=experiment.classes,
            scale=summary.owners[path.stem].scale,
        ).miou
    variants = {"correct": answers, "3% wrong": add_wrong_answers(answers, experiment.classes.classes, rng)}
    for title, variant in variants.items():
        reviews = [scorer.estimate_scores(variant[index::_REVIEW_COUNT]) for index in range(_REVIEW_COUNT)]
        for estimates in zip(*(review.estimates for review in reviews if review), strict=True):
            name = estimates[0].model
            print_coverage(f"{task.name}, {title}, {name}", estimates, true_mious[name])


def measure_gain(experiment: Experiment, run: StoredRun, seed: int, split: str) -> None:
    """The student learns from one review, of which 3% of the answers are wrong."""
    task = experiment.task
    sampler = QuestionSampler(run, read_summary(run))
    oracle = Oracle(run.target, sampler.image_ids, task.directory / "train" / "labels", task.encoding)
    rng = np.random.default_rng(seed)
    answers = oracle.answer_questions(sampler.draw_questions(rng, _ANSWER_COUNT, set()))
    answers_file = experiment.directory / f"answers-{seed}.jsonl"
    write_answers(answers_file, add_wrong_answers(answers, experiment.classes.classes, rng))
    taught_run = experiment.run_finetuning(f"answers-{seed}", run, {}, answers_files=[answers_file])
    before, after = (experiment.score_student(each_run, split).miou for each_run in (run, taught_run))
    seconds = read_summary(taught_run).seconds
    print(
        f"{task.name}, {split}: {before:.1f} mIoU, and {after:.1f} after {seconds:.0f} s of learning",
        flush=True,
    )


@configure_logging()
def main() -> None:
    parser = create_task_parser(__doc__)
    parser.add_argument("--split", default="test")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    configure_model_process()
    for task in list_tasks(arguments.streets, arguments.task):
        experiment = Experiment(task, arguments.out / task.name, select_device())
        run = experiment.run_default_recipe(0)
        measure_gain(experiment, run, arguments.seed, arguments.split)
        measure_coverage(experiment, run, arguments.seed)


if __name__ == "__main__":
    main()
