"""`ucda demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ucda.cli.options import DeviceOption
from ucda.cli.output import print_scores
from ucda.common.progress import logger


def run_demo(
    output_directory: Annotated[
        Path | None,
        Option("--out", metavar="DIR", help="A new directory.", show_default="demo, then demo-2, ..."),
    ] = None,
    seed: Annotated[int, Option("--seed", min=0, help="Seeds the scenes and all training.")] = 0,
    party: Annotated[
        str | None,
        Option(
            "--party", metavar="NAME", help="Only write the files of: coordinator, daylight, dusk or fog."
        ),
    ] = None,
    device: DeviceOption = "auto",
) -> None:
    """Run everything on generated street scenes, with no download and no data."""
    from ucda.demo import runner

    directory = output_directory or runner.find_output_directory()
    if party:
        runner.write_party_files(directory, seed, party, device)
        logger.info(f"Wrote the files of {party} to {directory}.")
        return
    print_scores(runner.run_demo(directory, seed, device))
    logger.info(f"See {directory / 'before-after.png'} and {directory / 'run' / 'report.html'}.")
    logger.info("These scenes show the workflow, and say nothing about accuracy on real data.")
