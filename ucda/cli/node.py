"""`ucda node`: an owner's commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from ucda.cli.options import DEVICE_HELP
from ucda.cli.status import (
    JsonStatusOption,
    MetricsOption,
    exit_if_status_is_unreadable,
    format_json,
    serve_optional_metrics,
)
from ucda.common.errors import UserError
from ucda.common.progress import logger
from ucda.common.terminal import print_text

if TYPE_CHECKING:
    from ucda.clients.node.directory import Node

app = typer.Typer(
    help="Take part in a federation with a model that stays on this machine.", no_args_is_help=True
)

DirectoryArgument = Annotated[Path, Argument(metavar="DIR", help="The node directory.")]
RunArgument = Annotated[str, Argument(metavar="RUN", help="The run's id as `status` shows it, or its start.")]
NodeDeviceOption = Annotated[
    str | None,
    Option(
        "--device", metavar="NAME", help=DEVICE_HELP, show_default="as last given to `node init`, or auto"
    ),
]


@app.command("init")
def create_node(
    directory: DirectoryArgument,
    invitation_file: Annotated[
        Path, Option("--invitation", metavar="FILE", help="The coordinator's invitation.toml.")
    ],
    source_file: Annotated[
        Path, Option("--source", metavar="FILE", help="The source file: your model and policy.")
    ],
    proxy: Annotated[
        str | None,
        Option("--proxy", metavar="URL", help="The proxy to connect through.", show_default="HTTPS_PROXY"),
    ] = None,
    extra_ca: Annotated[
        Path | None,
        Option("--extra-ca", metavar="FILE", help="The certificate of a proxy that inspects TLS."),
    ] = None,
    device: NodeDeviceOption = None,
) -> None:
    """Check that the model loads, and create this owner's key. An existing node keeps its key."""
    from ucda.clients.node import service

    node = service.initialise_node(directory, invitation_file, source_file, proxy, extra_ca, device)
    logger.info(f"Send {node.public_key_file} to the coordinator, and confirm both fingerprints another way.")
    if node.is_running:
        logger.info("Restart `ucda node run` for the change to take effect.")
    invitation = node.invitation
    print_text(f"Invitation: {invitation.fingerprint} ({invitation.address})\nOwner: {node.fingerprint}")


@app.command("run")
def run_node(
    directory: DirectoryArgument,
    app_name: Annotated[
        str, Option("--app", metavar="MODULE", help="The installed ClientApp; the only code that is run.")
    ] = "clients.source",
    device: NodeDeviceOption = None,
    metrics_address: MetricsOption = None,
) -> None:
    """Serve the coordinator's requests, until Ctrl-C or SIGTERM."""
    from ucda.clients.node import service, status

    node = _open_node(directory)
    with serve_optional_metrics(metrics_address, lambda: status.list_metrics(status.read_status(node))):
        service.run_node(node, app_name, device)


@app.command("status")
def print_status(directory: DirectoryArgument, as_json: JsonStatusOption = False) -> None:
    """Show the budgets and runs. Exits with 0 only if the coordinator has responded within a minute."""
    from ucda.clients.node.status import format_status, read_status

    with exit_if_status_is_unreadable():
        node = _open_node(directory)
        status = read_status(node)
    print_text(format_json(status) if as_json else "\n".join(format_status(status, node)))
    if not status.is_healthy:
        raise typer.Exit(1)


@app.command("approve")
def approve_run(directory: DirectoryArgument, run: RunArgument) -> None:
    """Let a run go ahead, for the purpose and the amount of work that `status` shows."""
    from ucda.clients.node.service import decide_on_run

    print_text(f"Approved run {decide_on_run(_open_node(directory), run, True)}.")


@app.command("decline")
def decline_run(directory: DirectoryArgument, run: RunArgument) -> None:
    """Refuse a run for good, before it starts or halfway, and delete its images."""
    from ucda.clients.node.service import decide_on_run

    print_text(f"Declined run {decide_on_run(_open_node(directory), run, False)}. Its images are deleted.")


@app.command("pause")
def pause_node(directory: DirectoryArgument) -> None:
    """Take no frames and do no work, after the current request. Deletions still happen."""
    from ucda.clients.consent import set_paused

    set_paused(_open_node(directory).state_directory, True)
    print_text("Paused.")


@app.command("resume")
def resume_node(directory: DirectoryArgument) -> None:
    """End a pause."""
    from ucda.clients.consent import set_paused

    set_paused(_open_node(directory).state_directory, False)
    print_text("Resumed.")


@app.command("scorecard")
def print_scorecard(directory: DirectoryArgument, run: RunArgument, device: NodeDeviceOption = None) -> None:
    """Show what a run gave you, and score its refined copy on your own labelled data. Nothing is sent."""
    from ucda.api.scorecard import update_private_scores
    from ucda.clients.node.status import format_run, read_run_status
    from ucda.clients.source_file import Source
    from ucda.clients.state import OwnerState

    node = _open_node(directory)
    source = Source.read(node.source_file)
    run_state = OwnerState(node.state_directory).find_run(run)
    update_private_scores(source, run_state, device or node.settings.device or "auto")
    print_text("\n".join(format_run(read_run_status(run_state, source.config.policy))))
    if not source.config.scorecard:
        logger.info(
            "For scores, give `images`, `labels` and `encoding` under [scorecard] in the source file."
        )


@app.command("export")
def export_refined_copy(
    directory: DirectoryArgument,
    run: RunArgument,
    output_path: Annotated[Path, Option("--out", metavar="PATH", help="A new file or directory.")],
) -> None:
    """Write a run's refined copy as a checkpoint in the format of your own."""
    from ucda.clients.refined_checkpoint import write_refined_checkpoint
    from ucda.clients.source_file import Source
    from ucda.clients.state import OwnerState

    node = _open_node(directory)
    run_state = OwnerState(node.state_directory).find_run(run)
    if not run_state.refined_directory.exists():
        raise UserError(f"Run {run_state.id} has not refined your model.")
    write_refined_checkpoint(Source.read(node.source_file), run_state.refined_directory, output_path)
    logger.info(f"Wrote {output_path}.")


@app.command("purge")
def purge_images(directory: DirectoryArgument) -> None:
    """Delete every run's images now, which ends this owner's part in them. Refined models stay."""
    from ucda.clients.state import OwnerState

    with OwnerState.open_locked(_open_node(directory).state_directory) as state:
        run_ids = state.delete_images(-float("inf"), "purge")
    lines = [f"Deleted the images of run {run_id}." for run_id in run_ids]
    print_text("\n".join(lines) or "No run has images here.")


def _open_node(directory: Path) -> "Node":
    from ucda.clients.node.directory import Node

    return Node.open(directory)
