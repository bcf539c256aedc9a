import pytest

from ucda.server.method.intervals import Difference, Estimate
from ucda.server.report.quality_check import (
    SourceEvidence,
    check_with_review,
    check_with_validation,
    check_without_labels,
)
from ucda.server.run.results import Comparison, StudentAssessment, ValidationScore
from ucda.server.run.summary_schema import QualityCheck, ReviewSummary

CLASS_NAMES = ["road", "fence", "person"]


def create_score(*ious):
    known_ious = [iou for iou in ious if iou is not None]
    return ValidationScore(
        miou=sum(known_ious) / len(known_ious), iou=dict(zip(CLASS_NAMES, ious, strict=True))
    )


SOURCE_SCORES = {"a": create_score(70, 30, 20), "b": create_score(50, 10, 40)}


@pytest.mark.parametrize(
    ("student_ious", "image_count", "expected_status", "expected_regressions"),
    [
        ((80, 30, 40), 20, "pass", []),
        ((99, 23, 40), 20, "pass", ["fence"]),
        ((99, 90, 31), 20, "fail", ["person"]),
        ((57, 25, 33), 20, "warn", []),
        ((54, 24, 32), 20, "fail", ["road"]),
        ((80, 30, 40), 4, "unknown", []),
        ((20, 24, 32), 4, "fail", ["road"]),
    ],
)
def test_validation_scores_decide(student_ious, image_count, expected_status, expected_regressions):
    check = check_with_validation(create_score(*student_ious), SOURCE_SCORES, image_count, ["person"])
    assert (check.status, check.regressed_classes) == (expected_status, expected_regressions)
    assert all(any(name in reason for reason in check.reasons) for name in expected_regressions)


def test_class_on_which_no_source_reaches_15_iou_cannot_regress():
    check = check_with_validation(
        create_score(80, None, 0), {"a": create_score(60, None, 14)}, 20, ["person"]
    )
    assert (check.status, check.regressed_classes) == ("pass", [])


def create_comparison(weighted_iou, person_recall=0.9):
    return Comparison(weighted_iou=weighted_iou, cells=[9000, 500, 500], recall=[0.9, 0.9, person_recall])


def run_check(
    stability=0.65, owner_iou=0.6, label_iou=0.9, image_count=32, person_fit=0.4, weight=1, **recalls
):
    assessment = StudentAssessment(
        pseudo_labels=create_comparison(label_iou, recalls.get("label_recall", 0.9)),
        owners={"a": create_comparison(owner_iou, recalls.get("owner_recall", 0.9))},
    )
    source = SourceEvidence(((0,), (1,), (2,)), stability, [0.8, 0.4, person_fit], weight)
    return check_without_labels(assessment, {"a": source}, image_count, CLASS_NAMES, ["person"])


@pytest.mark.parametrize(
    ("evidence", "expected_status", "expected_reason"),
    [
        ({}, "pass", "that source's stability is"),
        ({"label_iou": 0.7}, "warn", "distil.steps"),
        ({"label_iou": 0.4}, "fail", "distil.steps"),
        ({"stability": 0.4}, "warn", "may all be wrong"),
        ({"stability": 0.8, "owner_iou": 0.7}, "warn", "strong source a"),
        ({"stability": 0.8, "owner_iou": 0.88}, "pass", "that source's stability is"),
        ({"owner_iou": 0.45}, "warn", "leading source a"),
        ({"owner_recall": 0.3}, "pass", "that source's stability is"),
        ({"owner_recall": 0.3, "stability": 0.8, "owner_iou": 0.8}, "warn", "critical class person"),
        ({"owner_recall": 0.05, "weight": 0.1}, "pass", "that source's stability is"),
        ({"stability": None}, "unknown", "not measured"),
        ({"image_count": 3}, "unknown", "at least 8 images"),
        ({"owner_recall": 0.05}, "warn", "critical class person"),
        ({"owner_recall": 0.05, "person_fit": 0.02}, "pass", "that source's stability is"),
        ({"label_recall": 0.05, "person_fit": 0.02}, "warn", "critical class person"),
    ],
)
def test_verdict_without_labels_opens_with_its_most_severe_reason(evidence, expected_status, expected_reason):
    check = run_check(**evidence)
    assert check.status == expected_status
    assert expected_reason in check.reasons[0]
    assert check.regressed_classes == (["person"] if "person" in expected_reason else [])


@pytest.mark.parametrize(
    ("advantage", "person_iou", "answer_count", "earlier_status", "is_validated", "expected_status"),
    [
        (8, 50, 1000, "warn", False, "pass"),
        (8, 50, 100, "warn", False, "warn"),
        (8, 50, 1000, "fail", True, "fail"),
        (8, 10, 1000, "pass", False, "fail"),
        (0, 50, 1000, "pass", False, "unknown"),
        (0, 50, 1000, "pass", True, "pass"),
        (-2, 50, 1000, "pass", False, "warn"),
        (-6, 50, 1000, "pass", True, "fail"),
    ],
)
def test_review_decides_the_verdict_only_if_it_is_conclusive(
    advantage, person_iou, answer_count, earlier_status, is_validated, expected_status
):
    intervals = {"person": (person_iou - 8, person_iou + 8)}
    review = ReviewSummary(
        answer_count=answer_count,
        skipped_count=0,
        error_rate=0,
        student=Estimate(
            model="student", miou=50 + advantage, iou={"person": person_iou}, iou_intervals=intervals
        ),
        sources=[Estimate(model="a", miou=50, iou={"person": 50})],
        advantage=Difference(value=advantage, interval=(advantage - 4, advantage + 4)),
        fusion_miou=50,
        owner_gains={},
    )
    earlier = QualityCheck(status=earlier_status, reasons=[], regressed_classes=[])
    assert check_with_review(review, earlier, is_validated, ["person"]).status == expected_status
