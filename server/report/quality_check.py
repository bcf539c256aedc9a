"""The verdict on a student: whether it beats its best source, overall and class by class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ucda.common.data.class_map import Groups
from ucda.server.run.results import Comparison, StudentAssessment, ValidationScore
from ucda.server.run.summary_schema import QualityCheck, QualityStatus, ReviewSummary

MIN_SOURCE_IOU = 15
"""A class can regress only if a source has at least this IoU on it."""
MIN_RETAINED_FRACTION = 0.8
"""A class has regressed if the student has less than this fraction of that source's IoU."""

_MIN_VALIDATION_IMAGES = 5
_MIN_REVIEW_ANSWERS = 300
_WARN_MIOU_DEFICIT = 1
_FAIL_MIOU_DEFICIT = 3

# The limits without ground truth. docs/results.md has the runs that they were chosen on.
_MIN_SAMPLE_IMAGES = 8
_MIN_LABEL_AGREEMENT = 0.8
_FAIL_LABEL_AGREEMENT = 0.6
_MIN_STABILITY = 0.55
_STRONG_STABILITY = 0.74
# How far the student's agreement with a source may be below that source's stability.
_STRONG_AGREEMENT_MARGIN = 0.04
_WEAK_AGREEMENT_MARGIN = 0.12
# A class of a weak source counts only if it has these, and the student may correct most of it.
_MIN_SOURCE_WEIGHT = 0.25
_MIN_CLASS_FIT = 0.2
_MIN_WEAK_CLASS_RECALL = 0.15
_MIN_CLASS_RECALL = 0.5
_MIN_CLASS_CELLS = 50

_SEVERITY: Sequence[QualityStatus] = ("pass", "unknown", "warn", "fail")
Finding = tuple[QualityStatus, str]


@dataclass(frozen=True)
class SourceEvidence:
    """What is known about one unrefined owner without ground truth."""

    groups: Groups
    stability: float | None
    fit_by_group: Sequence[float]
    weight: float
    """Its weight in the fusion, 0-1."""

    @property
    def is_strong(self) -> bool:
        return self.stability is not None and self.stability >= _STRONG_STABILITY


def check_with_validation(
    student: ValidationScore,
    references: Mapping[str, ValidationScore],
    image_count: int,
    critical_classes: Sequence[str],
) -> QualityCheck:
    """Compare the student's scores with those of `references`: the sources, and any starting model."""
    best_name = max(references, key=lambda name: references[name].miou)
    deficit = references[best_name].miou - student.miou
    status: QualityStatus = "pass"
    if deficit > _WARN_MIOU_DEFICIT:
        status = "fail" if deficit >= _FAIL_MIOU_DEFICIT else "warn"
    findings: list[Finding] = [
        (
            status,
            f"On {image_count} validation images the student scores {student.miou:.1f} mIoU, "
            f"against {references[best_name].miou:.1f} for {best_name}.",
        )
    ]
    if image_count < _MIN_VALIDATION_IMAGES:
        findings.append(("unknown", f"A verdict needs at least {_MIN_VALIDATION_IMAGES} validation images."))
    regressions = {}
    for class_name, iou in student.iou.items():
        best_iou, name = max((score.iou[class_name] or 0, name) for name, score in references.items())
        if _has_regressed(iou or 0, best_iou):
            regressions[class_name] = f"its IoU is {iou or 0:.1f}, against {best_iou:.1f} for {name}"
    return _build_verdict(findings, regressions, critical_classes, "fail")


def check_with_review(
    review: ReviewSummary, earlier: QualityCheck, is_validated: bool, critical_classes: Sequence[str]
) -> QualityCheck:
    """A conclusive review replaces a verdict without labels, and can only lower one from validation masks."""
    description = review.describe_advantage()
    if (
        not (description and review.advantage and review.advantage.interval)
        or review.answer_count < _MIN_REVIEW_ANSWERS
    ):
        return earlier
    low, high = review.advantage.interval
    status: QualityStatus = "unknown"
    if low > -_WARN_MIOU_DEFICIT:
        status = "pass"
    elif review.advantage.value < -_WARN_MIOU_DEFICIT:
        status = "fail" if high < 0 and review.advantage.value <= -_FAIL_MIOU_DEFICIT else "warn"
    score = f"From {review.answer_count} answers, the student is estimated at {review.student.miou:.1f} mIoU."
    regressions = {}
    for class_name, (_, student_high) in review.student.iou_intervals.items():
        iou = review.student.iou[class_name] or 0
        best_iou, name = max((source.iou[class_name] or 0, source.model) for source in review.sources)
        if _has_regressed(iou, best_iou) and student_high < best_iou:
            regressions[class_name] = f"its IoU is about {iou:.0f}, against {best_iou:.0f} for {name}"
    check = _build_verdict([(status, f"{score} {description}")], regressions, critical_classes, "fail")
    if is_validated and earlier.status != "unknown" and check.status in ("pass", "unknown"):
        return earlier
    return (
        check
        if check.status == "pass"
        else max(check, earlier, key=lambda verdict: _SEVERITY.index(verdict.status))
    )


def _has_regressed(iou: float, best_source_iou: float) -> bool:
    return best_source_iou >= MIN_SOURCE_IOU and iou < MIN_RETAINED_FRACTION * best_source_iou


def check_without_labels(
    assessment: StudentAssessment,
    sources: Mapping[str, SourceEvidence],
    image_count: int,
    class_names: Sequence[str],
    critical_classes: Sequence[str],
) -> QualityCheck:
    """Judge the student by its agreement with the pseudo-labels and the owners, on `image_count` images."""
    findings = [_check_standing(assessment, sources), _check_training(assessment.pseudo_labels)]
    if image_count < _MIN_SAMPLE_IMAGES:
        findings.append(("unknown", f"A verdict without labels needs at least {_MIN_SAMPLE_IMAGES} images."))
    regressions = {}
    for name, source in sources.items():
        if not source.is_strong and source.weight < _MIN_SOURCE_WEIGHT:
            continue
        comparison = assessment.owners[name]
        min_recall = _MIN_CLASS_RECALL if source.is_strong else _MIN_WEAK_CLASS_RECALL
        for group, fit in zip(source.groups, source.fit_by_group, strict=False):
            if fit >= _MIN_CLASS_FIT and _is_lost(comparison, group[0], min_recall):
                regressions[class_names[group[0]]] = (
                    f"the student keeps {comparison.recall[group[0]]:.0%} of the pixels that {name} gives it"
                )
    for class_id, class_name in enumerate(class_names):
        if _is_lost(assessment.pseudo_labels, class_id, _MIN_CLASS_RECALL):
            recall = assessment.pseudo_labels.recall[class_id]
            regressions[class_name] = f"the student keeps {recall:.0%} of its pseudo-labelled pixels"
    return _build_verdict(findings, regressions, critical_classes, "warn")


def _is_lost(comparison: Comparison, class_id: int, min_recall: float) -> bool:
    return comparison.cells[class_id] >= _MIN_CLASS_CELLS and comparison.recall[class_id] < min_recall


def _check_training(pseudo_labels: Comparison) -> Finding:
    agreement = pseudo_labels.weighted_iou
    description = f"The student matches its pseudo-labels at {agreement:.0%} IoU"
    if agreement >= _MIN_LABEL_AGREEMENT:
        return "pass", f"{description}."
    status: QualityStatus = "fail" if agreement < _FAIL_LABEL_AGREEMENT else "warn"
    return status, f"{description}, expected at least {_MIN_LABEL_AGREEMENT:.0%}. Raise distil.steps."


def _check_standing(assessment: StudentAssessment, sources: Mapping[str, SourceEvidence]) -> Finding:
    """A stable source is accurate, so a student that departs far from it is probably worse."""
    stabilities = {name: source.stability for name, source in sources.items() if source.stability is not None}
    if not stabilities:
        return (
            "unknown",
            "The sources' stability was not measured, so only validation masks can rank the student.",
        )
    best_name = max(stabilities, key=stabilities.__getitem__)
    if stabilities[best_name] < _MIN_STABILITY:
        return "warn", (
            f"No source is stable on these images (at most {stabilities[best_name]:.0%}, expected at least "
            f"{_MIN_STABILITY:.0%}), so they may all be wrong."
        )
    leading_name = max(stabilities, key=lambda name: sources[name].weight)
    slack_by_name = {
        name: assessment.owners[name].weighted_iou
        - stability
        + (_STRONG_AGREEMENT_MARGIN if sources[name].is_strong else _WEAK_AGREEMENT_MARGIN)
        for name, stability in stabilities.items()
        if sources[name].is_strong or name == leading_name
    }
    name = min(slack_by_name, key=slack_by_name.__getitem__)
    description = (
        f"The student matches the {'strong' if sources[name].is_strong else 'leading'} source {name} "
        f"at {assessment.owners[name].weighted_iou:.0%} IoU, "
        f"and that source's stability is {stabilities[name]:.0%}"
    )
    if slack_by_name[name] < 0:
        return "warn", f"{description}. It departs so far from that source that it may be worse."
    return "pass", f"{description}."


def _build_verdict(
    findings: Sequence[Finding],
    regressions: Mapping[str, str],
    critical_classes: Sequence[str],
    critical_status: QualityStatus,
) -> QualityCheck:
    """The most severe finding decides. `regressions` maps each regressed class to its evidence."""
    findings = list(findings)
    for name, evidence in regressions.items():
        if name in critical_classes:
            findings.append((critical_status, f"The critical class {name} has regressed: {evidence}."))
        else:
            findings.append(("pass", f"The class {name} has regressed: {evidence}."))
    findings.sort(key=lambda finding: -_SEVERITY.index(finding[0]))
    return QualityCheck(
        status=findings[0][0], reasons=[reason for _, reason in findings], regressed_classes=list(regressions)
    )
