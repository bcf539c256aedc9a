"""A run's report: its tables and loss curves."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ucda.common.atomic_io import write_bytes
from ucda.common.models.device import Device
from ucda.common.models.serialisation import read_architecture
from ucda.server.method.intervals import Estimate
from ucda.server.report.confusion_table import build_confusion_table
from ucda.server.report.diagnostics import compute_owner_gains, find_weak_classes, list_warnings
from ucda.server.report.gallery import WINNER_LAYER_TITLE, create_owner_classes, render_gallery
from ucda.server.report.next_steps import list_next_steps
from ucda.server.report.rendering import map_names_to_colours, render_page
from ucda.server.run.results import ValidationScore
from ucda.server.run.state import RunState
from ucda.server.run.stored_run import StoredRun
from ucda.server.run.summary_schema import Summary, ValidationSummary

_MAX_OWNER_COLUMNS = 40
_MAX_CURVES = 24
_MAX_CURVE_POINTS = 200
_STAGE_BY_REQUEST_TYPE = {
    "describe": "meet",
    "put_images": "send images",
    "predict": "predict",
    "put_supervision": "send supervision",
    "refine": "refine",
    "close": "close",
}


@dataclass(frozen=True)
class _LossCurve:
    name: str
    points: list[tuple[float, float]]
    """Points in a box of 100 × 40, with zero at the bottom."""
    max_loss: float
    last_step: int
    last_loss: float


def write_report(run: StoredRun, summary: Summary, device: Device) -> None:
    directory = run.directory
    settings = run.manifest.settings
    classes = run.manifest.classes
    owners = summary.owners
    validation = summary.validation
    has_student = directory.model.exists()
    student_counts = validation.student.confusion if validation and validation.student else None
    page = render_page(
        "report/run.html",
        name=directory.path.resolve().name,
        summary=summary,
        settings=settings,
        student=read_architecture(directory.model).backbone if has_student else None,
        warnings=list_warnings(summary, run.manifest.count_validation_overlap()),
        weak_classes=find_weak_classes(summary),
        owner_gains=compute_owner_gains(summary),
        next_steps=list_next_steps(run, summary),
        gallery=render_gallery(run, summary, device) if settings.report_frames else {},
        classes=map_names_to_colours(classes.classes, classes),
        owner_legends={
            WINNER_LAYER_TITLE: map_names_to_colours(list(owners), create_owner_classes(len(owners)))
        },
        contributors=sorted(owners, key=lambda name: -owners[name].share)[:_MAX_OWNER_COLUMNS],
        scores=_list_first_columns(validation) if validation else [],
        refined_scores=_list_refined_columns(validation) if validation else [],
        confusion=build_confusion_table(student_counts, classes.classes) if student_counts else None,
        curves=_list_loss_curves(run.state.metrics),
        phases=_sum_phases(run.state),
    )
    write_bytes(directory.report_file, page)


def _list_first_columns(validation: ValidationSummary) -> list[Estimate]:
    """The student comes first, so that a narrow screen shows it."""
    sources = [*validation.before.items(), *validation.sources.items()][:_MAX_OWNER_COLUMNS]
    return _build_columns([("Student", validation.student), ("Fusion", validation.fusion_before), *sources])


def _list_refined_columns(validation: ValidationSummary) -> list[Estimate]:
    return _build_columns(
        [("Fusion", validation.fusion_after), *validation.after.items()][:_MAX_OWNER_COLUMNS]
    )


def _build_columns(scores: Sequence[tuple[str, ValidationScore | None]]) -> list[Estimate]:
    return [Estimate(model=title, miou=score.miou, iou=score.iou) for title, score in scores if score]


def _list_loss_curves(metrics: Mapping[str, Mapping[int, float]]) -> list[_LossCurve]:
    curves = []
    for name, series in metrics.items():
        if name.startswith("loss/"):
            last_step = list(series)[-1]
            max_loss = max(series.values()) or 1
            points = [(100 * step / last_step, 40 - 38 * loss / max_loss) for step, loss in series.items()]
            points = points[: -1 : 1 + len(points) // _MAX_CURVE_POINTS] + points[-1:]
            curves.append(
                _LossCurve(name.removeprefix("loss/"), points, max_loss, last_step, series[last_step])
            )
    return curves[-_MAX_CURVES:]


def _sum_phases(state: RunState) -> dict[str, Counter[str]]:
    """Sum each stage's seconds and bytes over rounds and owners."""
    phases: dict[str, Counter[str]] = defaultdict(Counter)
    for stage_name, result in state.stages.items():
        phases[stage_name.rstrip("0123456789 ")].update(result.model_dump(include={"seconds"}))
    for traffic_by_request_type in state.traffic.values():
        for request_type, traffic in traffic_by_request_type.items():
            phases[_STAGE_BY_REQUEST_TYPE[request_type]].update(traffic.model_dump())
    return phases
