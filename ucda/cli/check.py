"""`ucda check`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ucda.cli.options import DeviceOption
from ucda.cli.output import print_check_results
from ucda.common.progress import logger
from ucda.common.terminal import print_text

_CHECKPOINT_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".tar", ".safetensors", ".onnx")


def run_checks(
    path: Annotated[
        Path,
        Argument(
            metavar="FILE|DIR", help="A source file, a node or federation directory, or a bare checkpoint."
        ),
    ],
    classes: Annotated[
        str | None,
        Option("--classes", metavar="NAME|FILE", help="The run's classes, to match the model's against."),
    ] = None,
    images: Annotated[
        Path | None, Option("--images", metavar="DIR", help="Run the model on a few of these.")
    ] = None,
    output_directory: Annotated[
        Path, Option("--out", metavar="DIR", help="Gets an image of their overlays.")
    ] = Path(),
    device: DeviceOption = "auto",
) -> None:
    """Find what would go wrong in a pilot, and its fix. For a bare checkpoint, draft a source file."""
    if path.suffix.lower() in _CHECKPOINT_SUFFIXES or (path / "config.json").is_file():
        from ucda.clients.loaders.format_detection import draft_source_file

        print_text(draft_source_file(path), end="")
        logger.info("That is a draft. Save it as source.toml, edit it, and check that.")
        return

    from ucda.api import check

    if print_check_results(check.run_checks(path, classes, images, output_directory, device)):
        raise typer.Exit(1)
