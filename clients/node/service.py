"""Implements `ucda node init`, `run`, `approve` and `decline`."""

import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from filelock import Timeout

from ucda.clients import audit
from ucda.clients.node.directory import SETTINGS_FILE, Node
from ucda.clients.policy import Policy
from ucda.clients.state import OwnerState
from ucda.common.errors import UserError
from ucda.common.locks import acquire_exclusive_lock
from ucda.common.progress import logger
from ucda.common.protocol.invitation import Invitation
from ucda.common.supervisor import (
    Service,
    build_model_environment,
    build_python_command,
    build_relay_environment,
    find_free_port,
    supervise_services,
)

_CLEANUP_INTERVAL_SECONDS = 10


def initialise_node(
    directory: Path,
    invitation_file: Path,
    source_file: Path,
    proxy: str | None,
    extra_ca: Path | None,
    device: str | None,
) -> Node:
    """Check that the model loads on its device, and then create or update the node."""
    # Imported here, because the other commands of a node need no PyTorch.
    from ucda.clients.source_file import Source
    from ucda.common.models.device import select_device

    invitation = Invitation.read(invitation_file)
    if not device and (directory / SETTINGS_FILE).exists():
        device = Node(directory).settings.device
    Source.read(source_file).load_model().move_to(select_device(device or "auto"))
    return Node.create(directory, invitation, source_file, proxy, extra_ca, device)


def run_node(node: Node, app: str, device: str | None = None) -> None:
    """Supervise the SuperNode and executor processes, and delete expired images, until interrupted."""
    policy = Policy.from_source_file(node.source_file)
    app_module = _resolve_app(app)
    if device:
        from ucda.common.models.device import select_device  # this process otherwise needs no PyTorch

        select_device(device)
    _ = node.build_route().proxy  # raises for a scheme that the child processes could not use
    with acquire_exclusive_lock(node.lock_file, f"{node.directory}: this node is already running."):
        node.write_flower_config(device)
        node.write_health("The node is starting.")
        port = find_free_port()
        supernode = Service(
            build_python_command("ucda.clients.node.supernode", node.directory, port),
            build_relay_environment(node.flower_home),
        )
        executor = Service(
            build_python_command("ucda.clients.node.executor", node.directory, port, app_module),
            build_model_environment(node.flower_home),
        )
        logger.info(f"Running {app} for {node.source_file}. No code from the coordinator is run.")
        last_cleanup_time = -float("inf")
        with supervise_services(supernode, executor, interval_seconds=0.25) as ticks:
            for _ in ticks:
                if executor.poll_process():  # the SuperNode would wait indefinitely for the lost reply
                    supernode.stop()
                    node.write_health("The executor process exited and is restarting.")
                supernode.poll_process()
                if time.monotonic() - last_cleanup_time > _CLEANUP_INTERVAL_SECONDS:
                    last_cleanup_time = time.monotonic()
                    policy = _delete_expired_images(node, policy)
    logger.info("The node has stopped.")


def _resolve_app(app: str) -> str:
    """Return the importable `module[:attribute]` for the value of --app."""
    module_name = app.partition(":")[0]
    if module_name == "clients.source":  # the documented name of the built-in ClientApp
        return f"ucda.{app}"
    with suppress(ImportError, ValueError):
        if find_spec(module_name):
            return app
    raise UserError(f"--app {app}: no such module is installed. The default is clients.source.")


def _delete_expired_images(node: Node, policy: Policy) -> Policy:
    """Delete the images older than `keep_days`, and return the policy that was applied.

    The policy is read from the source file. `policy` is the fallback while that file cannot be read.
    """
    with suppress(UserError):
        policy = Policy.from_source_file(node.source_file)
    # A request that holds the lock deletes the expired images itself.
    with suppress(Timeout, OSError), OwnerState.open_locked(node.state_directory, timeout=0) as state:
        for run_id in state.delete_images(policy.keep_days, "keep_days"):
            logger.info(f"Deleted the images of run {run_id} after {policy.keep_days:g} days.")
    return policy


def decide_on_run(node: Node, id_prefix: str, is_approved: bool) -> str:
    """Record the owner's decision, delete a declined run's images, and return the run's id."""
    state = OwnerState(node.state_directory)
    run = state.find_run(id_prefix)
    if run.consent.decision == "declined" and is_approved:
        raise UserError(f"Run {run.id} was declined, which is final. The coordinator can start another.")
    if is_approved and run.id in state.usage and state.usage[run.id].closed:
        raise UserError(f"Run {run.id} has ended, so there is nothing to approve.")
    run.consent.record_decision(is_approved)
    if not is_approved:
        with OwnerState.open_locked(node.state_directory) as locked_state:
            locked_state.get_run(run.id).close_run()
            audit.append_entry(node.state_directory, {"run": run.id, "deleted": "decline"})
    return run.id
