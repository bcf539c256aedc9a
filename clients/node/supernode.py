"""Runs Flower's SuperNode with its calls to the coordinator intercepted. It uses Flower's private API.

An unpatched SuperNode unzips any app bundle, sleeps for seconds between polls, and after some errors stops
polling or drops a message without exiting. Here every such error terminates the process. The supervisor
restarts it, and the new session signals the coordinator to retry the request.

python -m ucda.clients.node.supernode NODE_DIRECTORY PORT
"""

import hashlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import httpx
from flwr.common.constant import Status
from flwr.proto import fab_pb2, fleet_pb2, message_pb2, run_pb2, runtime_pb2
from flwr.supercore.constant import TaskType
from flwr.supernode import fleet_http_connection
from flwr.supernode import start_client_internal as node_loop
from flwr.supernode.cli import flower_supernode
from flwr.supernode.nodestate import nodestate_factory
from flwr.supernode.nodestate.in_memory_nodestate import InMemoryNodeState
from flwr.supernode.servicer.runtime import runtime_handlers

from ucda.clients import audit
from ucda.clients.node.connection import ConnectionCheckError, FleetClient, probe_coordinator
from ucda.clients.node.directory import Node
from ucda.clients.state import OwnerState
from ucda.common.atomic_io import write_bytes
from ucda.common.backoff import Backoff
from ucda.common.errors import get_first_line
from ucda.common.patching import replace_attributes
from ucda.common.process import configure_logging
from ucda.common.progress import logger
from ucda.common.protocol.bounded_download import is_within_bounds

_EMPTY_BUNDLE = fab_pb2.Fab(hash_str=hashlib.sha256().hexdigest())
_HEALTH_REPORT_INTERVAL_SECONDS = 5
_DOWNLOAD_TIMEOUT_SECONDS = 600
_EXECUTOR_POLL_SECONDS = 3
_MIN_HELD_POLL_SECONDS = 0.5
_acquire_task = runtime_handlers.acquire_task


class _GuardedFleetClient(FleetClient):
    """A Fleet API client that exits on any error, reports health, and never downloads an app bundle."""

    def __init__(self, node: Node, backoff: Backoff) -> None:
        super().__init__(node.build_route())
        self._node = node
        self._backoff = backoff
        self._last_report_time = 0.0
        self.message_downloaded = threading.Event()

    def _unary_unary(self, **kwargs: Any) -> Any:
        response = _wrap_with_exit_on_error(self._node, super()._unary_unary)(**kwargs)
        if time.monotonic() - self._last_report_time > _HEALTH_REPORT_INTERVAL_SECONDS:
            self._last_report_time = time.monotonic()
            self._node.write_health()
        return response

    def ActivateNode(self, request: fleet_pb2.ActivateNodeRequest) -> fleet_pb2.ActivateNodeResponse:
        """Deactivate the previous session first: an interrupted one blocks activation for a minute."""
        node_id_path = self._node.flower_home / "node-id"
        with suppress(OSError, ValueError, httpx.HTTPError), FleetClient(self._node.build_route()) as client:
            client.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=int(node_id_path.read_text())))
        response = super().ActivateNode(request)
        with suppress(OSError):
            write_bytes(node_id_path, str(response.node_id).encode())
        logger.info(f"Connected to {self._node.invitation.address}.")
        return response

    def PullMessages(self, request: fleet_pb2.PullMessagesRequest) -> fleet_pb2.PullMessagesResponse:
        """Pull the next message, but discard and audit it if it exceeds its size bound."""
        start_time = time.monotonic()
        response = super().PullMessages(request)
        if time.monotonic() - start_time > _MIN_HELD_POLL_SECONDS:  # the SuperLink has done the waiting
            self._backoff.reset()
        if all(map(is_within_bounds, response.message_object_trees)):
            return response
        cause = "a message exceeded its size bound and was not downloaded"
        audit.append_entry(
            self._node.state_directory, {"request": None, "refused": "BAD_REQUEST", "cause": cause}
        )
        # The SuperLink delivers a message again, and no later one, until it is confirmed.
        metadata = response.messages_list[0].metadata
        self.ConfirmMessageReceived(
            message_pb2.ConfirmMessageReceivedRequest(
                node=request.node, run_id=metadata.run_id, message_object_id=metadata.message_id
            )
        )
        return fleet_pb2.PullMessagesResponse()

    def ConfirmMessageReceived(
        self, request: message_pb2.ConfirmMessageReceivedRequest
    ) -> message_pb2.ConfirmMessageReceivedResponse:
        self.message_downloaded.set()
        return super().ConfirmMessageReceived(request)

    def PushMessages(self, request: fleet_pb2.PushMessagesRequest) -> fleet_pb2.PushMessagesResponse:
        self._backoff.reset()
        return super().PushMessages(request)

    def GetRun(self, request: run_pb2.GetRunRequest) -> run_pb2.GetRunResponse:
        """Return a stub run, so that none of the coordinator's run metadata is used."""
        run = run_pb2.Run(
            run_id=request.run_id, fab_hash=_EMPTY_BUNDLE.hash_str, primary_task_type=TaskType.SERVER_APP
        )
        return run_pb2.GetRunResponse(run=run)

    def GetFab(self, request: fab_pb2.GetFabRequest) -> fab_pb2.GetFabResponse:
        """Return an empty bundle, so that the coordinator's bundle is never downloaded."""
        return fab_pb2.GetFabResponse(fab=_EMPTY_BUNDLE)


class BoundedNodeState(InMemoryNodeState):
    """Flower's state, without the records of earlier messages and tasks that it retains indefinitely."""

    def create_task(self, *arguments: Any, **options: Any) -> int | None:
        """A SuperNode handles one message at a time, so no reply can refer to an earlier message now."""
        with self.lock_message_store:
            self.message_store = {key: record for key, record in self.message_store.items() if record.message}
        with self.lock_task_store:
            for task in self.get_tasks(statuses=[Status.FINISHED]):
                del self.task_store[task.task_id]
        return super().create_task(*arguments, **options)


def acquire_downloaded_task(
    message_downloaded: threading.Event, request: runtime_pb2.AcquireTaskRequest, state: BoundedNodeState
) -> runtime_pb2.AcquireTaskResponse:
    """Hold the executor's poll until a message is complete, since each poll takes CPU time from the model."""
    message_downloaded.wait(_EXECUTOR_POLL_SECONDS)
    message_downloaded.clear()
    return _acquire_task(request, state)


def _report_and_exit(node: Node, cause: str) -> NoReturn:
    problem = f"The connection to the coordinator was lost ({cause}). Reconnecting."
    node.write_health(problem)
    logger.warning(problem)
    os._exit(1)  # works from any thread, and bypasses Flower's handlers


def _wrap_with_exit_on_error(node: Node, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that any exception terminates the process."""

    def call_function(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except httpx.HTTPStatusError as error:
            _report_and_exit(node, f"HTTP {error.response.status_code}")
        except Exception as error:
            _report_and_exit(node, get_first_line(error)[:120])

    return call_function


def _delete_all_images(node: Node) -> None:
    """Delete all runs' images: the coordinator has removed this owner, and cannot send it a Close."""
    with suppress(OSError), OwnerState.open_locked(node.state_directory) as state:
        for run_id in state.delete_images(-float("inf"), "removed"):
            logger.info(f"Deleted the images of run {run_id}: the coordinator has removed this node.")


def _wait_for_coordinator(node: Node) -> None:
    """Block until a probe of the coordinator succeeds, logging each change of error topic."""
    backoff = Backoff(10)
    last_logged_topic = ""
    while True:
        try:
            probe_coordinator(node.build_route())
            return
        except ConnectionCheckError as error:
            if error.topic == "key":
                _delete_all_images(node)
            node.write_health(str(error))
            if error.topic != last_logged_topic:
                logger.warning(f"{error} Retrying until the connection succeeds.")
            last_logged_topic = error.topic
        time.sleep(1)
        backoff.wait()


@configure_logging()
def run_supernode(node: Node, port: str) -> None:
    """Wait for the coordinator, then patch and run Flower's SuperNode with its Runtime API on `port`."""
    # uvicorn would log the port, which is only for the executor.
    for logger_name in ("uvicorn.error", "uvicorn.access"):
        logging.getLogger(logger_name).addFilter(lambda record: record.levelno > logging.INFO)
    _wait_for_coordinator(node)
    backoff = Backoff(1)
    client = _GuardedFleetClient(node, backoff)
    pull_objects = partial(
        node_loop.pull_objects, initial_backoff=0.02, backoff_cap=2, max_time=_DOWNLOAD_TIMEOUT_SECONDS
    )
    replace_attributes(
        fleet_http_connection, FleetHttpClient=SimpleNamespace(from_server_address=lambda *_, **__: client)
    )
    replace_attributes(nodestate_factory, InMemoryNodeState=BoundedNodeState)
    replace_attributes(
        runtime_handlers, acquire_task=partial(acquire_downloaded_task, client.message_downloaded)
    )
    replace_attributes(
        node_loop,
        # Flower sleeps 3 s when it pulls no message, and 0.5 s when its local state holds no reply.
        time=SimpleNamespace(sleep=lambda seconds: backoff.wait() if seconds >= 1 else time.sleep(0.03)),
        get_fused_config_from_fab=lambda *_: {},
        pull_objects=_wrap_with_exit_on_error(node, pull_objects),
        push_object_contents_from_iterable=_wrap_with_exit_on_error(
            node, node_loop.push_object_contents_from_iterable
        ),
    )
    sys.argv = ["flower-supernode", *build_supernode_arguments(node, port), "--isolation", "process"]
    sys.argv += ["--superexec-auth-secret-file", str(node.executor_secret_file)]
    flower_supernode()
    _report_and_exit(node, "Flower's SuperNode stopped polling")


def build_supernode_arguments(node: Node, port: str) -> list[str]:
    """Return the `flower-supernode` arguments that connect `node` to its coordinator."""
    options = {
        "--superlink": node.invitation.address,
        "--root-certificates": node.root_certificates_file,
        "--auth-supernode-private-key": node.key_file,
        "--node-config": node.flower_config_file,
        "--host": "127.0.0.1",
        "--port": port,
    }
    return [str(argument) for option in options.items() for argument in option]


if __name__ == "__main__":
    run_supernode(Node(Path(sys.argv[1])), sys.argv[2])
