"""Estimating a run's accuracy from answers about single pixels."""

import os
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from ucda.api.arguments import DeviceName, StrPath, format_parameter, isolate_call, parse_integer
from ucda.common.errors import UserError, format_error
from ucda.common.models.device import select_device
from ucda.common.progress import logger
from ucda.server.inputs.derived_run import open_finished_run
from ucda.server.inputs.repair import report_damaged_files
from ucda.server.inputs.resume import lock_run_directory
from ucda.server.report.summary import record_review
from ucda.server.review.answer_log import open_answer_log
from ucda.server.review.oracle import Oracle
from ucda.server.review.questions import QuestionSampler
from ucda.server.review.scoring import AnswerScorer
from ucda.server.review.session import ReviewSession
from ucda.server.review.web_server import serve_review
from ucda.server.run.answers import MAX_ANSWERS, SUFFIX, is_answers_path
from ucda.server.run.manifest import format_path
from ucda.server.run.summary_schema import ReviewSummary, Summary


def _log_url(url: str) -> None:
    logger.info(f"Open {url}")
    logger.info("Finish on the page, or with Ctrl-C. The same command continues the review.")


@isolate_call
def review_run(
    run: StrPath,
    *,
    output_file: StrPath,
    question_count: int = 1000,
    oracle_labels: StrPath | None = None,
    encoding: StrPath | None = None,
    port: int = 0,
    on_ready: Callable[[str], object] = _log_url,
    seed: int | None = None,
    device: DeviceName = "auto",
) -> ReviewSummary | None:
    """Ask for the class of single pixels on a local page, and estimate each model's IoU from the answers.

    It returns when the review is finished or interrupted, and adds the estimates to the run's summary and
    report. The result is None if no answer names a class.

    Args:
        run: A finished run.
        output_file: The answers, ending in .jsonl. An existing file is continued.
        question_count: The number of answers at which the review ends, those in the file included.
        oracle_labels: Masks for all of the run's images, which answer instead of a person.
        encoding: The encoding of those masks.
        port: The page's port on loopback. 0 selects a free one.
        on_ready: Called with the page's URL. By default it is logged.
        seed: Makes the questions reproducible. By default each review draws its own.
        device: "auto", "cpu", "cpu-float32", "cuda" or "cuda:N".
    """
    question_count = parse_integer("question_count", question_count, 1, MAX_ANSWERS)
    port = parse_integer("port", port, 0, 65535)
    seed = None if seed is None else parse_integer("seed", seed, 0, 2**63 - 1)
    if not is_answers_path(path := Path(output_file)):
        raise UserError(
            f"{format_parameter('output_file')} is {path}, expected a name that ends in {SUFFIX}."
        )
    if encoding is not None and oracle_labels is None:
        raise UserError(f"{format_parameter('encoding')}: only with {format_parameter('oracle_labels')}.")
    selected_device = select_device(device)
    stored_run = open_finished_run(Path(run))
    with open_answer_log(path, stored_run) as log, report_damaged_files(stored_run.directory.path):
        sampler = QuestionSampler(stored_run, Summary.load(stored_run.directory.summary_file))
        scorer = AnswerScorer(stored_run, sampler, selected_device)
        asked_pixels = log.list_asked_pixels()
        # With the same stream, a continued review would draw beside the pixels that were already asked.
        rng = np.random.default_rng(None if seed is None else [seed, len(asked_pixels)])
        missing_count = question_count - log.count_answers()
        if missing_count <= 0:
            logger.info(f"{path} already has {question_count} answers. Raise --question-count for more.")
        elif oracle_labels is not None:
            encoding_name = None if encoding is None else os.fspath(encoding)
            oracle = Oracle(stored_run.target, sampler.image_ids, Path(oracle_labels), encoding_name)
            log.append_answers(
                oracle.answer_questions(sampler.draw_questions(rng, missing_count, asked_pixels))
            )
        else:
            with (
                closing(ReviewSession(log, sampler, scorer, question_count, rng)) as session,
                serve_review(stored_run, session, port) as url,
                suppress(KeyboardInterrupt),
            ):
                on_ready(url)
                session.wait_until_finished()
        if not (review := scorer.estimate_scores(log.list_scoring_answers())):
            return None
        review = review.model_copy(update={"answers_file": format_path(log.path)})
        try:
            with lock_run_directory(stored_run.directory.path):
                record_review(stored_run, review, selected_device)
        except (OSError, UserError) as error:  # the run may be read-only, or locked by another review
            logger.warning(f"The run's report is not updated. {format_error(error)}")
    return review
