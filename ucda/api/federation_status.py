"""`ucda federation status`: the owners, runs and unconfirmed deletions, as data and as metrics."""

import httpx
from pydantic import BaseModel

from ucda.clients.node.connection import ConnectionCheckError, Route, probe_coordinator
from ucda.common.errors import UserError, format_error
from ucda.common.monitoring import Metric
from ucda.common.protocol import keys
from ucda.common.protocol.limits import Budget
from ucda.server.federation import certificates
from ucda.server.federation.control import ControlClient
from ucda.server.federation.directory import Federation


class OwnerStatus(BaseModel):
    name: str
    fingerprint: str
    is_connected: bool
    budget: Budget | None
    """As the owner last stated it."""


class OpenRunStatus(BaseModel):
    id: str
    directory: str
    is_in_progress: bool
    waiting_for: dict[str, str]
    """Maps each owner that holds the run up to the cause."""


class FederationStatus(BaseModel):
    is_healthy: bool
    problem: str | None
    address: str
    certificate_days_left: int
    owners: list[OwnerStatus]
    runs: list[OpenRunStatus]
    recalls: dict[str, list[str]]
    """Maps a run id to the owners that have yet to confirm that they deleted its frames."""


def read_federation_status(federation: Federation) -> FederationStatus:
    problem = None
    online_fingerprints: set[str] = set()
    try:
        if not federation.is_running:
            raise UserError(f"It is not up. Run `ucda federation up {federation.directory}`.")
        _check_public_port(federation)
        online_fingerprints = ControlClient(federation).list_online_fingerprints()
    except httpx.HTTPError:
        problem = "The SuperLink does not respond. See what `ucda federation up` prints."
    except (UserError, OSError) as error:
        problem = format_error(error)
    owners = [
        OwnerStatus(
            name=name,
            fingerprint=fingerprint,
            is_connected=fingerprint in online_fingerprints,
            budget=federation.read_budget(fingerprint),
        )
        for name, fingerprint in federation.owner_registry.read_fingerprints().items()
    ]
    runs = [
        OpenRunStatus(
            id=queued_run.directory.name,
            directory=str(queued_run.run_directory),
            is_in_progress=not index,
            waiting_for=queued_run.waiting_causes,
        )
        for index, queued_run in enumerate(federation.list_open_runs())
    ]
    return FederationStatus(
        is_healthy=not problem,
        problem=problem,
        address=federation.settings.address,
        certificate_days_left=certificates.get_remaining_validity(
            federation.certificates.server_certificate_file
        ).days,
        owners=owners,
        runs=runs,
        recalls={run_id: sorted(names) for run_id, names in federation.list_recalls().items()},
    )


def _check_public_port(federation: Federation) -> None:
    """Connect as an owner would, with a key that is on no roster."""
    route = Route(federation.settings.address, federation.invitation.authority, keys.generate_key())
    try:
        probe_coordinator(route)
    except ConnectionCheckError as error:
        if error.topic == "key":
            return
        raise
    raise UserError(f"{route.address} accepts an unknown key. Point it at `listen`, and at nothing else.")


def list_federation_metrics(status: FederationStatus) -> list[Metric]:
    waiting_names = {name for run in status.runs for name in run.waiting_for}
    metrics = [
        Metric("federation_healthy", "Whether an owner could connect.", status.is_healthy),
        Metric(
            "federation_certificate_days_left",
            "The TLS certificate's validity.",
            status.certificate_days_left,
        ),
        Metric("federation_open_runs", "The runs that are queued or in progress.", len(status.runs)),
    ]
    for owner in status.owners:
        labels = {"owner": owner.name}
        recall_count = sum(owner.name in names for names in status.recalls.values())
        metrics += [
            Metric("owner_connected", "Whether the owner's node is connected.", owner.is_connected, labels),
            Metric(
                "owner_awaited", "Whether a run is held up by the owner.", owner.name in waiting_names, labels
            ),
            Metric(
                "owner_unconfirmed_deletions", "The runs that it has yet to delete.", recall_count, labels
            ),
        ]
        if budget := owner.budget:
            metrics.append(
                Metric("owner_images_left", "Its image budget, as last stated.", budget.images_left, labels)
            )
            metrics.append(
                Metric("owner_steps_left", "Its step budget, as last stated.", budget.steps_left, labels)
            )
    return metrics
