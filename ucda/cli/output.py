"""Printing the API's results. It imports their types only for checking, so that `--help` stays fast."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ucda.common.progress import logger
from ucda.common.terminal import escape_name, print_text

if TYPE_CHECKING:
    from ucda import ExportReport, ReviewSummary, Score, Summary
    from ucda.api.check_result import CheckResult
    from ucda.server.method.intervals import Estimate


def print_check_results(results: Iterable["CheckResult"]) -> set[str]:
    """Return the topics that have a problem."""
    failed_topics = set()
    for result in results:
        print_text(f"{'ok' if result.is_ok else 'PROBLEM':<8} {result.topic:<13} {result.message}")
        if not result.is_ok:
            failed_topics.add(result.topic)
    return failed_topics


def print_scores(scores: Sequence["Score | Estimate"]) -> None:
    table = Table(box=None)
    table.add_column("IoU")
    for score in scores:
        table.add_column(Text(escape_name(score.model)), justify="right", overflow="fold")
    for name in scores[0].iou:
        cells = ("-" if score.iou[name] is None else f"{score.iou[name]:.1f}" for score in scores)
        table.add_row(Text(escape_name(name)), *cells)
    table.add_row("mIoU", *(f"{score.miou:.1f}" for score in scores), style="bold")
    Console().print(table)


def print_review(review: "ReviewSummary") -> None:
    print_scores(review.estimates)
    for estimate in review.estimates:
        if estimate.interval:
            low, high = estimate.interval
            print_text(
                f"{estimate.model}: {estimate.miou:.1f} mIoU, with a 95% interval of {low:.1f} to {high:.1f}."
            )
    print_text(f"{review.describe_advantage() or ''} From {review.answer_count} answers.".strip())


def print_export_report(report: "ExportReport") -> None:
    width, height = report.image_size
    parity = ", ".join(f"{fraction:.3%} at {size[0]}×{size[1]}" for size, fraction in report.parity.items())
    print(f"Parameters       {report.parameter_count / 10**6:.1f} M")
    int8_share = (
        f", {report.int8_weight_fraction:.0%} of the weights in int8" if report.int8_agreement else ""
    )
    print(f"Size             {report.byte_count / 10**6:.1f} MB{int8_share}")
    print(f"FLOPs            {report.flops / 10**9:.1f} G at {width}×{height}, or half as many multiply-adds")
    print(f"Parity           {parity}")
    reference_ms = next(iter(report.latency_ms.values()))
    for name, latency_ms in report.latency_ms.items():
        speed = f"{1000 / latency_ms:.1f} frames a second, {reference_ms / latency_ms:.1f}×"
        print(f"{name:<16} {latency_ms:.1f} ms, {speed}")
    if report.int8_agreement:
        pixel_fraction, miou = report.int8_agreement
        print(f"int8 keeps       {pixel_fraction:.2%} of the labels; {100 * miou:.1f} mIoU against float32's")


def print_summary(run_directory: Path, summary: "Summary") -> None:
    validation = summary.validation
    if masks := summary.labelled_scores:
        logger.info(
            f"On the labelled images: {masks.before.miou:.1f} mIoU before, "
            f"and {masks.after.miou:.1f} after training on them."
        )
    if validation and validation.student:
        message = f"The student scores {validation.student.miou:.1f} mIoU on the validation set"
        if summary.parent:
            (starting_score,) = validation.before.values()
            message += f", against {starting_score.miou:.1f} before this run"
        logger.info(f"{message}.")
    check = summary.quality_check
    log = logger.warning if check.status in ("warn", "fail") else logger.info
    log(f"Quality check: {check.status}.")
    for reason in check.reasons:
        log(f"- {reason}")
    logger.info(f"Report: {run_directory / 'report.html'}")
    finished = f"Finished {run_directory} in {summary.seconds:.0f} s"
    if summary.parent:
        answers = f" and {summary.learnt_answers} answers" if summary.learnt_answers else ""
        logger.info(f"{finished}, with {len(summary.labelled)} labelled images{answers}.")
        return
    agreements = [f"{name} {iou:.0%}" for name, iou in summary.health.agreement.items() if iou is not None]
    logger.info(f"The owners' agreement with the pseudo-labels: {', '.join(agreements)}")
    shares = ", ".join(f"{name} {owner.share:.0%}" for name, owner in summary.owners.items())
    logger.info(f"{finished}. Share of the pseudo-labels: {shares}.")
    for name, owner in summary.owners.items():
        if owner.excluded:
            logger.warning(f"{name} was excluded. {owner.excluded}")
