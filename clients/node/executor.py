"""Replaces `flower-superexec`: imports the local ClientApp once, and passes every message to it.

It uses Flower's private API. It exits on any error, and its supervisor then restarts it and the SuperNode.

python -m ucda.clients.node.executor NODE_DIRECTORY PORT APP
"""

import logging
import os
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from pkgutil import resolve_name

import httpx
from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode, SubStatus
from flwr.common.serde import context_from_proto
from flwr.proto import runtime_pb2
from flwr.proto.node_pb2 import Node as FlowerNode
from flwr.supercore.constant import TaskType
from flwr.supercore.error import FlowerError
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.inflatable.inflatable_protobuf_utils import (
    make_confirm_message_received_fn_protobuf,
    make_pull_object_fn_protobuf,
)
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime.run_clientapp import push_message

from ucda.clients import audit
from ucda.clients.node.cpu_lock import acquire_cpu_lock
from ucda.clients.node.directory import Node
from ucda.clients.source import read_owner_config
from ucda.common.backoff import Backoff
from ucda.common.errors import UserError, get_first_line
from ucda.common.models.device import select_device
from ucda.common.process import configure_logging, configure_model_process
from ucda.common.protocol.bounded_download import BoundedDownload

logger = logging.getLogger("ucda.owner")

# The SuperNode stores a task's message right after it creates the task.
_MESSAGE_TIMEOUT_SECONDS = 10


def serve_tasks(app: ClientApp, node: Node, address: str) -> None:
    """Execute each task of the SuperNode at `address` with `app`. The SuperNode holds an idle poll."""
    auth_interceptor = SuperExecAuthHttpInterceptor(
        master_secret=node.executor_secret_file.read_bytes(),
        protected_methods={"/flwr.proto.Runtime/AcquireTask"},
    )
    supernode_client = RuntimeHttpClient.from_server_address(address, True, None, [auth_interceptor])
    while True:
        try:
            task = supernode_client.AcquireTask(
                runtime_pb2.AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
            )
        except httpx.TransportError:  # the SuperNode is still connecting
            time.sleep(0.5)
            continue
        if task.token:
            token_interceptor = RuntimeTokenHttpInterceptor(task.token)
            with RuntimeHttpClient.from_server_address(address, True, None, [token_interceptor]) as client:
                _execute_task(app, client, node.state_directory)


def _needs_cpu_lock(device_name: str) -> bool:
    """Return whether the model runs without CUDA and with no thread limit from OMP_NUM_THREADS."""
    try:
        return "OMP_NUM_THREADS" not in os.environ and not select_device(device_name).is_cuda
    except UserError:  # the GPU is unusable: the app reports that, and still handles a Close request
        return False


def _execute_task(app: ClientApp, client: RuntimeHttpClient, state_directory: Path) -> None:
    """Download the task's message, pass it to `app`, and push the reply to the SuperNode."""
    heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(client))
    heartbeat.start()
    context = context_from_proto(client.PullTaskInput(runtime_pb2.PullTaskInputRequest()).context)
    if message := _download_message(client, context):
        reply = _call_app(app, message, context, state_directory)
        # The SuperLink then frees an abandoned reply in time. On Flower 1.42, it drops one with a longer TTL.
        reply.metadata.ttl = message.metadata.created_at + message.metadata.ttl - reply.metadata.created_at
        push_message(client, reply, context)
    heartbeat.stop()
    client.PushTaskOutput(runtime_pb2.PushTaskOutputRequest(sub_status=SubStatus.COMPLETED))


def _download_message(client: RuntimeHttpClient, context: Context) -> Message | None:
    """Return None if the SuperNode has discarded the message, as it does once the TTL has expired."""
    backoff = Backoff(0.5)
    deadline = time.monotonic() + _MESSAGE_TIMEOUT_SECONDS
    while not (response := client.PullMessages(runtime_pb2.PullAppMessagesRequest())).messages_list:
        if time.monotonic() > deadline:
            return None
        backoff.wait()
    flower_node = FlowerNode(node_id=context.node_id)
    object_tree = response.message_object_trees[0]
    pull_object = make_pull_object_fn_protobuf(client.PullObject, flower_node, context.run_id)
    download = BoundedDownload(response.messages_list[0], object_tree, pull_object)
    while not (message := download.poll_message()):
        backoff.wait()
    # Without the confirmation, the request and its images would stay in the SuperNode's memory.
    confirm_receipt = make_confirm_message_received_fn_protobuf(
        client.ConfirmMessageReceived, flower_node, context.run_id
    )
    confirm_receipt(object_tree.object_id)
    return message


def _call_app(app: ClientApp, message: Message, context: Context, state_directory: Path) -> Message:
    try:
        with acquire_cpu_lock() if _needs_cpu_lock(read_owner_config(context).device) else nullcontext():
            return app(message, context)
    except Exception as error:
        logger.exception("The ClientApp raised an exception while handling a message.")
        audit.append_entry(
            state_directory, {"request": None, "refused": "INTERNAL", "cause": get_first_line(error)[:500]}
        )
        # The text is constant: Flower's executor would send the exception's text to the coordinator.
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, "The app failed."), reply_to=message)


if __name__ == "__main__":
    configure_model_process()
    node_directory, port, app_name = sys.argv[1:]
    try:
        with configure_logging():
            client_app = resolve_name(app_name if ":" in app_name else f"{app_name}:app")
            serve_tasks(client_app, Node(Path(node_directory)), f"127.0.0.1:{port}")
    except (httpx.HTTPError, FlowerError):
        sys.exit("The connection was lost during a request. Its progress is kept for the retry.")
