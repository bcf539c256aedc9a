"""`ucda federation`: the coordinator's commands."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from ucda.cli.output import print_check_results
from ucda.cli.status import (
    JsonStatusOption,
    MetricsOption,
    exit_if_status_is_unreadable,
    format_json,
    serve_optional_metrics,
)
from ucda.common.progress import logger
from ucda.common.terminal import print_text

if TYPE_CHECKING:
    from ucda.server.federation.directory import Federation

app = typer.Typer(help="Set up and host a federation of owners.", no_args_is_help=True)

DirectoryArgument = Annotated[Path, Argument(metavar="DIR", help="The federation directory.")]
NameArgument = Annotated[str, Argument(help="This owner's name in every run.")]


@app.command("init")
def create_federation(
    directory: DirectoryArgument,
    address: Annotated[
        str, Option("--address", metavar="HOST:PORT", help="Where owners reach this machine.")
    ],
    listen: Annotated[
        str | None,
        Option(
            "--listen",
            metavar="HOST:PORT",
            help="Where to listen, if the port is forwarded.",
            show_default="that port",
        ),
    ] = None,
) -> None:
    """Create the keys, the certificates and the invitation."""
    from ucda.common.protocol.invitation import Address
    from ucda.server.federation.directory import Federation

    federation = Federation.create(
        directory, Address.parse(address), Address.parse(listen) if listen else None
    )
    logger.info(f"Send {federation.invitation_file} to each owner, and confirm its fingerprint another way.")
    print_text(f"Invitation: {federation.invitation.fingerprint}")


@app.command("add")
def add_owner(
    directory: DirectoryArgument,
    name: NameArgument,
    key_file: Annotated[Path, Argument(metavar="FILE", help="Its owner.pub.")],
) -> None:
    """Put an owner on the roster."""
    from ucda.common.protocol import keys

    federation = _open_federation(directory)
    public_key = keys.read_public_key(key_file)
    federation.owner_registry.add_owner(name.strip(), public_key)
    _sync_owner_registry(federation)
    print_text(f"Added {name.strip()}: {keys.compute_fingerprint(public_key)}")


@app.command("remove")
def remove_owner(directory: DirectoryArgument, name: NameArgument) -> None:
    """Take an owner off the roster. Its key is refused from then on, and its node deletes all frames."""
    from ucda.server.federation import cancellation

    federation = _open_federation(directory)
    cancellation.remove_owner(federation, name.strip())
    _sync_owner_registry(federation)
    print_text(f"Removed {name.strip()}. Its node deletes its frames now, or when it next connects.")


@app.command("cancel")
def cancel_run(
    directory: DirectoryArgument,
    run: Annotated[Path, Argument(metavar="RUN", help="The run's directory, or its id.")],
) -> None:
    """Stop a run permanently. Each owner deletes its frames, at once or when it next connects."""
    from ucda.server.federation import cancellation, service

    federation = _open_federation(directory)
    run_id = cancellation.cancel_run(federation, run)
    print_text(f"Cancelled run {run_id}.")
    if names := service.wait_for_deletion(federation, run_id):
        print_text(
            f"Yet to delete its frames: {', '.join(names)}. Each one is asked when it connects, "
            "and `ucda federation status` lists those that remain."
        )
    else:
        print_text("Every owner on the roster has confirmed the deletion of its frames.")


@app.command("up")
def run_federation(directory: DirectoryArgument, metrics_address: MetricsOption = None) -> None:
    """Host the federation, until Ctrl-C or SIGTERM."""
    from ucda.api.federation_status import list_federation_metrics, read_federation_status
    from ucda.server.federation import service

    federation = _open_federation(directory)
    with serve_optional_metrics(
        metrics_address, lambda: list_federation_metrics(read_federation_status(federation))
    ):
        service.run_federation(federation)


@app.command("status")
def print_status(directory: DirectoryArgument, as_json: JsonStatusOption = False) -> None:
    """Show the owners and the runs. Exits with 0 only if an owner could connect."""
    from ucda.api.check import list_status_results
    from ucda.api.federation_status import read_federation_status

    with exit_if_status_is_unreadable():
        status = read_federation_status(_open_federation(directory))
    if as_json:
        print_text(format_json(status))
    else:
        print_check_results(list_status_results(status))
    if not status.is_healthy:
        raise typer.Exit(1)


@app.command("renew")
def renew_certificate(directory: DirectoryArgument) -> None:
    """Replace the TLS certificate and its key now. `up` does so by itself before they expire."""
    federation = _open_federation(directory)
    federation.renew_certificates(force=True)
    print_text(f"Invitation: {federation.invitation.fingerprint}")


def _open_federation(directory: Path) -> "Federation":
    from ucda.server.federation.directory import Federation

    return Federation.open(directory)


def _sync_owner_registry(federation: "Federation") -> None:
    """Apply the roster to a running SuperLink at once. If this fails, `up` does it within seconds."""
    if federation.is_running:
        from ucda.server.federation.control import ControlClient

        with suppress(Exception):
            ControlClient(federation).sync_owner_registry()
