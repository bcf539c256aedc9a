"""What the status commands and the services of a node and of a federation share."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from ucda.common.errors import UserError, format_error
from ucda.common.monitoring import Metric, serve_metrics

if TYPE_CHECKING:
    from pydantic import BaseModel

JsonStatusOption = Annotated[bool, Option("--json", help="Print one JSON object.")]
MetricsOption = Annotated[
    str | None,
    Option("--metrics", metavar="HOST:PORT", help="Serve Prometheus metrics there.", show_default="off"),
]
_UNREADABLE_EXIT_CODE = 2


def format_json(status: "BaseModel") -> str:
    return json.dumps(status.model_dump(mode="json"))


@contextmanager
def exit_if_status_is_unreadable() -> Iterator[None]:
    """A monitor must be able to tell a wrong directory from an unhealthy service, whose exit code is 1."""
    try:
        yield
    except (UserError, OSError) as error:
        typer.echo(f"Error: {format_error(error)}", err=True)
        raise typer.Exit(_UNREADABLE_EXIT_CODE) from None


def serve_optional_metrics(
    address: str | None, list_metrics: Callable[[], Iterable[Metric]]
) -> AbstractContextManager[None]:
    from ucda.common.protocol.invitation import Address

    if address is None:
        return nullcontext()
    parsed_address = Address.parse(address)
    return serve_metrics(parsed_address.host, parsed_address.port, list_metrics)
