"""The command line's entry point. Commands import PyTorch late, so that `--help` does not wait for it."""

import os
import sys
from typing import Annotated

import typer
from typer import Option

from ucda import __version__
from ucda.cli import adapt, check, demo, federation, models, node, review
from ucda.common.errors import UserError, format_error
from ucda.common.memory import skip_collection_at_exit
from ucda.common.process import configure_logging, configure_model_process

app = typer.Typer(
    help="Adapt private segmentation models to your unlabelled images, and distil them into one.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("demo")(demo.run_demo)
app.command("adapt")(adapt.run_adaptation)
app.command("review")(review.review_run)
app.command("select")(adapt.select_images)
app.command("clean")(adapt.delete_features)
app.command("evaluate")(models.evaluate_models)
app.command("predict")(models.predict_files)
app.command("check")(check.run_checks)
app.command("train")(models.train_source_model)
app.command("export")(models.export_model)
app.command("serve")(models.serve_model)
app.add_typer(federation.app, name="federation")
app.add_typer(node.app, name="node")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"ucda {__version__}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, Option("--version", help="Print the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main() -> None:
    skip_collection_at_exit()
    configure_model_process()
    try:
        with configure_logging():
            if "TORCHELASTIC_RUN_ID" in os.environ:
                from ucda.common.training import distributed

                distributed.run_distributed(app)
            else:
                app()
    except (UserError, OSError) as error:
        sys.exit(f"Error: {format_error(error)}")
