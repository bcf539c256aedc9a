"""The report's next steps, as whole commands that a shell can run from any directory."""

import shlex
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from ucda.server.run.stored_run import StoredRun
from ucda.server.run.summary_schema import Summary

_LABEL_BUDGET = 12


@dataclass(frozen=True)
class NextStep:
    text: str
    command: str | None = None


def list_next_steps(run: StoredRun, summary: Summary) -> list[NextStep]:
    if not run.directory.model.exists():
        return [NextStep("This run has no student. Start another with student.enabled = true.")]
    path = run.directory.path.resolve()
    steps = []
    has_dropped = _has_score_dropped(run, summary)
    if has_dropped:
        steps.append(NextStep("Do not ship this model yet: it may be worse than a model that it came from."))
    if unlabelled_count := len(run.list_unlabelled_ids()):
        steps += _list_review_steps(path, summary)
        steps += _list_labelling_steps(path, min(_LABEL_BUDGET, unlabelled_count))
    if not has_dropped:
        is_measured = bool(summary.validation or summary.review)
        text = "Export it." if is_measured else "Export it, once a review has shown that it is good enough."
        steps.append(
            NextStep(text, _format_command("export", path, "--out", _find_unused_path(path, ".onnx")))
        )
    return steps


def _has_score_dropped(run: StoredRun, summary: Summary) -> bool:
    """A new student may trade its teacher's accuracy for speed, so only the sources count against it."""
    if summary.quality_check.status in ("warn", "fail"):
        return True
    if summary.review and summary.review.advantage and summary.review.advantage.value < 0:
        return True
    if not (summary.validation and (student := summary.validation.student)):
        return False
    references = list(summary.validation_sources.values())
    if run.manifest.parent and not run.manifest.parent.distils:
        references += summary.validation.before.values()
    return any(student.miou < reference.miou for reference in references)


def _list_review_steps(path: Path, summary: Summary) -> list[NextStep]:
    steps = []
    if summary.review and summary.review.answers_file:
        answers_path = Path(summary.review.answers_file)
    else:
        answers_path = _find_unused_path(path, "-answers.jsonl")
        text = "Measure it without masks, by naming the class of 1,000 pixels."
        steps.append(NextStep(text, _format_command("review", path, "--out", answers_path)))
    output_path = _find_unused_path(path, "-reviewed")
    command = _format_command("adapt", "--from", path, "--labels", answers_path, "--out", output_path)
    return [*steps, NextStep("Have it learn from the review's answers.", command)]


def _list_labelling_steps(path: Path, budget: int) -> list[NextStep]:
    selection_path = _find_unused_path(path, "-chosen")
    export_path = selection_path / "labelled.zip"
    output_path = _find_unused_path(path, "-labelled")
    return [
        NextStep(
            "For a larger gain, select the frames that are most worth labelling.",
            _format_command("select", path, "--budget", budget, "--out", selection_path),
        ),
        NextStep(
            f"Label them in CVAT, save the export as {export_path.name} in that directory, "
            "and learn from it.",
            _format_command("adapt", "--from", path, "--labels", export_path, "--out", output_path),
        ),
    ]


def _find_unused_path(run_path: Path, ending: str) -> Path:
    paths = (
        run_path.with_name(f"{run_path.name}{f'-{number}' if number > 1 else ''}{ending}")
        for number in count(1)
    )
    return next(path for path in paths if not path.exists())


def _format_command(*arguments: object) -> str:
    return shlex.join(["ucda", *map(str, arguments)])
