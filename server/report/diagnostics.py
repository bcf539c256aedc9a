"""The report's warnings, weak classes and owners' gains, from a run's summary."""

from collections.abc import Mapping
from dataclasses import dataclass

from ucda.common.errors import format_truncated_list
from ucda.server.method.intervals import Difference
from ucda.server.run.summary_schema import Summary

_MIN_CLASS_AGREEMENT = 0.3
_MIN_STUDENT_AGREEMENT = 0.5
_MIN_CLASS_IOU = 40

ClassScores = Mapping[str, float | None]


@dataclass(frozen=True)
class WeakClass:
    name: str
    score: float | None
    best_source: str | None
    source_score: float | None


@dataclass(frozen=True)
class WeakClassTable:
    explanation: str
    score_title: str
    source_score_title: str
    rows: list[WeakClass]


@dataclass(frozen=True)
class OwnerGains:
    basis: str
    fusion_miou: float
    gains: dict[str, Difference]


def list_warnings(summary: Summary, validation_overlap_count: int) -> list[str]:
    health = summary.health
    warnings = [
        f"{name} was excluded. {owner.excluded}" for name, owner in summary.owners.items() if owner.excluded
    ]
    if health.collapse:
        warnings.append(f"A round of refinement was dropped: {health.collapse}.")
    if health.student_agreement is not None and health.student_agreement < _MIN_STUDENT_AGREEMENT:
        warnings.append(
            f"The student matches its pseudo-labels at only {health.student_agreement:.0%} mIoU. "
            "Train it for more steps."
        )
    if summary.untaught_classes:
        names = format_truncated_list(summary.untaught_classes, 8)
        warnings.append(f"The model never predicts {names}: nothing taught them.")
    if 2 * len(_list_low_agreement_classes(summary)) > len(health.agreement):
        warnings.append("The owners agree on few classes, so the pseudo-labels may be poor. See the gallery.")
    if validation_overlap_count:
        warnings.append(
            f"{validation_overlap_count} validation images are also target images, "
            "so those scores may be too high."
        )
    return warnings


def _list_low_agreement_classes(summary: Summary) -> list[str]:
    agreement = summary.health.agreement
    return [name for name, iou in agreement.items() if iou is not None and iou < _MIN_CLASS_AGREEMENT]


def find_weak_classes(summary: Summary) -> WeakClassTable:
    """Use the best evidence that the run has: validation masks, a review, or else the owners' agreement."""
    sources: dict[str, ClassScores]
    if summary.validation and summary.validation.student:
        basis = "on the validation set"
        scores = summary.validation.student.iou
        sources = {name: score.iou for name, score in summary.validation_sources.items()}
    elif summary.review:
        basis = "by the review's estimate"
        scores = summary.review.student.iou
        sources = {source.model: source.iou for source in summary.review.sources}
    else:
        return _find_weak_classes_without_labels(summary)
    low_names = [name for name, iou in scores.items() if iou is not None and iou < _MIN_CLASS_IOU]
    return WeakClassTable(
        f"The classes that have regressed, or on which the student has less than {_MIN_CLASS_IOU} IoU "
        f"{basis}. The sources are scored before refinement.",
        "Student's IoU",
        "Its IoU",
        _list_weak_rows(summary, low_names, scores, sources),
    )


def _find_weak_classes_without_labels(summary: Summary) -> WeakClassTable:
    def scale_to_percent(fractions: ClassScores) -> ClassScores:
        return {name: fraction and 100 * fraction for name, fraction in fractions.items()}

    sources = {name: scale_to_percent(owner.fit_by_class) for name, owner in summary.owners.items()}
    low_names = [*_list_low_agreement_classes(summary), *summary.untaught_classes]
    return WeakClassTable(
        "The classes that have regressed, that nothing taught, or on which the owners agree with the first "
        f"pseudo-labels at less than {_MIN_CLASS_AGREEMENT:.0%} IoU. Without labels, the best source "
        "is the one whose predictions best fit the guide's features. A review measures both.",
        "Agreement",
        "Its fit",
        _list_weak_rows(summary, low_names, scale_to_percent(summary.health.agreement), sources),
    )


def _list_weak_rows(
    summary: Summary, low_names: list[str], scores: ClassScores, sources: Mapping[str, ClassScores]
) -> list[WeakClass]:
    rows = []
    for name in dict.fromkeys([*summary.quality_check.regressed_classes, *low_names]):
        candidates = [(score, source) for source, values in sources.items() if (score := values.get(name))]
        source_score, best_source = max(candidates) if candidates else (None, None)
        rows.append(WeakClass(name, scores[name], best_source, source_score))
    return sorted(rows, key=lambda row: row.score or 0)


def compute_owner_gains(summary: Summary) -> OwnerGains | None:
    validation = summary.validation
    if validation and validation.fusion_before and validation.fusion_without:
        miou = validation.fusion_before.miou
        gains = {
            name: Difference(value=miou - score.miou) for name, score in validation.fusion_without.items()
        }
        return OwnerGains("on the validation set", miou, gains)
    review = summary.review
    if review and review.fusion_miou is not None and review.owner_gains:
        return OwnerGains(
            "by the review's estimate, with 95% intervals", review.fusion_miou, review.owner_gains
        )
    return None
