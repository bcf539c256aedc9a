"""`ucda review`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import ucda
from ucda.cli.options import ENCODING_HELP, DeviceOption
from ucda.cli.output import print_review
from ucda.common.progress import logger


def review_run(
    run: Annotated[Path, Argument(metavar="RUN", help="A finished run.")],
    output_file: Annotated[
        Path, Option("--out", metavar="FILE.jsonl", help="The answers. The same command again continues.")
    ],
    question_count: Annotated[
        int, Option("--question-count", metavar="N", help="The number of answers at which it ends.")
    ] = 1000,
    oracle_labels: Annotated[
        Path | None,
        Option("--oracle-labels", metavar="DIR", help="Masks that answer instead of a person, for tests."),
    ] = None,
    encoding: Annotated[str | None, Option("--encoding", metavar="NAME", help=ENCODING_HELP)] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON line for each model.")] = False,
    port: Annotated[
        int, Option("--port", metavar="N", help="The page's port on loopback.", show_default="a free one")
    ] = 0,
    seed: Annotated[
        int | None, Option("--seed", metavar="N", help="Seeds the questions.", show_default="random")
    ] = None,
    device: DeviceOption = "auto",
) -> None:
    """Estimate the accuracy of a run's student and sources, by naming the class of single pixels."""
    review = ucda.review_run(
        run,
        output_file=output_file,
        question_count=question_count,
        oracle_labels=oracle_labels,
        encoding=encoding,
        port=port,
        seed=seed,
        device=device,
    )
    if not review:
        logger.info("No answer names a class, so there is no estimate.")
    elif as_json:
        print("\n".join(json.dumps(estimate.model_dump()) for estimate in review.estimates))
    else:
        print_review(review)
