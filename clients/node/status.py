"""`ucda node status`: the node's health, budgets and runs, as data, as text and as metrics."""

import time
from datetime import UTC, datetime
from typing import Literal, get_args

from pydantic import BaseModel, Field

from ucda.clients import consent
from ucda.clients.consent import Proposal
from ucda.clients.node.directory import HEALTH_TIMEOUT_SECONDS, Node
from ucda.clients.policy import Policy, compute_budget
from ucda.clients.scorecard import PrivateScores, Scorecard
from ucda.clients.state import SECONDS_PER_DAY, OwnerRunState, OwnerState, Usage
from ucda.common.errors import UserError
from ucda.common.monitoring import Metric
from ucda.common.protocol.limits import Budget, format_time
from ucda.common.terminal import escape_name

RunPhase = Literal["awaiting approval", "open", "declined", "closed"]


class RunStatus(BaseModel):
    id: str
    phase: RunPhase
    proposal: Proposal | None
    images: int
    steps: int
    images_kept_until: datetime | None
    """None if the node holds none of the run's images."""
    refined_model: str | None
    share: float | None
    changed_fraction: float | None
    private_scores: PrivateScores | None


class NodeStatus(BaseModel):
    is_healthy: bool
    problem: str | None
    is_paused: bool
    key: str
    coordinator: str
    last_contact: datetime | None
    budget: Budget | None = None
    """None while the usage records are damaged."""
    disk_bytes: int = 0
    runs: list[RunStatus] = Field(default_factory=list)


def find_health_problem(node: Node) -> str:
    """Return the reason that the node is unhealthy, or an empty string if it is healthy."""
    health = node.health
    try:
        _ = OwnerState(node.state_directory).usage
    except UserError as error:
        return f"{error} Requests are refused until it is restored, or deleted to reset the budgets."
    if not node.is_running:
        return f"The node is not running. Start it with `ucda node run {node.directory}`."
    seconds_since_contact = time.time() - health.contact
    if seconds_since_contact > HEALTH_TIMEOUT_SECONDS and not health.problem:
        return f"The coordinator has not responded for {seconds_since_contact:.0f} s."
    return health.problem


def read_status(node: Node) -> NodeStatus:
    policy = Policy.from_source_file(node.source_file)
    state = OwnerState(node.state_directory)
    problem = find_health_problem(node)
    status = NodeStatus(
        is_healthy=not problem,
        problem=problem or None,
        is_paused=consent.is_paused(node.state_directory),
        key=node.fingerprint,
        coordinator=node.invitation.address,
        last_contact=datetime.fromtimestamp(node.health.contact, UTC) if node.health.contact else None,
    )
    try:
        status.budget = compute_budget(policy, state)
    except UserError:  # `problem` names the damaged file
        return status
    runs = list(map(state.get_run, state.list_run_ids()))
    status.disk_bytes = sum(run.count_disk_bytes() for run in runs)
    status.runs = [read_run_status(run, policy) for run in runs]
    return status


def read_run_status(run: OwnerRunState, policy: Policy) -> RunStatus:
    usage = run.state.usage.get(run.id, Usage())
    decision = run.consent.decision
    phase: RunPhase = "awaiting approval" if policy.approve and not decision else "open"
    if usage.closed or decision == "declined":
        phase = "declined" if decision == "declined" else "closed"
    expiry_time = datetime.fromtimestamp(usage.started + policy.keep_days * SECONDS_PER_DAY, UTC)
    scorecard = Scorecard.load(run)
    return RunStatus(
        id=run.id,
        phase=phase,
        proposal=run.consent.proposal,
        images=usage.image_count,
        steps=usage.step_count,
        images_kept_until=expiry_time if usage.image_count and not usage.closed else None,
        refined_model=str(run.refined_directory) if run.refined_directory.exists() else None,
        share=scorecard.share,
        changed_fraction=scorecard.changed_fraction,
        private_scores=scorecard.private_scores,
    )


def format_status(status: NodeStatus, node: Node) -> list[str]:
    last_contact = format_time(status.last_contact) if status.last_contact else "never"
    lines = [f"Unhealthy. {status.problem}" if status.problem else "Healthy."]
    if status.is_paused:
        lines.append(f"Paused. `ucda node resume {node.directory}` lets it work again.")
    lines += [f"Key: {status.key}", f"Coordinator: {status.coordinator}, last contact {last_contact}"]
    if status.budget:
        lines.append(
            f"Budget: {status.budget.format_remainder()}. Disk: {status.disk_bytes / 10**9:.2f} GB used."
        )
    for run in status.runs:
        lines += format_run(run)
        if run.phase == "awaiting approval":
            lines.append(f"  Decide with: ucda node approve {node.directory} {run.id}, or decline")
    return lines


def format_run(run: RunStatus) -> list[str]:
    retention = f"kept until {format_time(run.images_kept_until)}" if run.images_kept_until else "deleted"
    usage = f"{run.images:,} images, {retention}; {run.steps:,} steps" if run.images else "no images received"
    lines = [f"Run {run.id}: {run.phase}; {usage}"]
    if proposal := run.proposal:
        lines.append(f"  Purpose: {escape_name(proposal.purpose) or 'not stated'}")
    if proposal and proposal.images is not None:
        lines.append(
            f"  Asked for: {proposal.images:,} images, up to {proposal.predictions_per_image} predictions of "
            f"each, and {proposal.steps:,} refinement steps"
        )
    if run.share is not None:
        lines.append(f"  Your share of the pseudo-labels, as the coordinator states it: {run.share:.0%}")
    if run.refined_model:
        lines.append(f"  Refined copy: {run.refined_model}")
    if run.changed_fraction is not None:
        lines.append(f"  The copy gives {run.changed_fraction:.1%} of the run's pixels another class")
    if scores := run.private_scores:
        lines.append(
            f"  On your data: {scores.miou_before:.1f} mIoU before, and {scores.miou_after:.1f} after"
        )
    return lines


def list_metrics(status: NodeStatus) -> list[Metric]:
    phases = [run.phase for run in status.runs]
    metrics = [
        Metric("node_healthy", "Whether the coordinator has responded within a minute.", status.is_healthy),
        Metric("node_paused", "Whether the owner has paused the node.", status.is_paused),
        Metric("node_disk_bytes", "The disk space that the runs use.", status.disk_bytes),
        Metric(
            "node_images_held",
            "The images that are not yet deleted.",
            sum(run.images for run in status.runs if run.images_kept_until),
        ),
        *(
            Metric("node_runs", "The runs in each phase.", phases.count(phase), {"phase": phase})
            for phase in get_args(RunPhase)
        ),
    ]
    if status.budget:
        metrics.append(Metric("node_images_left", "The remaining image budget.", status.budget.images_left))
        metrics.append(Metric("node_steps_left", "The remaining step budget.", status.budget.steps_left))
    return metrics
