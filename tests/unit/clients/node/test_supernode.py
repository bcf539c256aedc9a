"""What a node retains of the messages that it has handled, and how its executor waits for the next one."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

from flwr.common.constant import SUPERLINK_NODE_ID, SubStatus
from flwr.proto.runtime_pb2 import AcquireTaskRequest, PullAppMessagesResponse
from flwr.supercore.constant import TaskType
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore

from tests.support.flower_messages import build_message
from ucda.clients.node import executor, supernode
from ucda.clients.node.supernode import BoundedNodeState


def test_node_state_retains_only_the_current_message_and_task():
    state = BoundedNodeState(InMemoryObjectStore())
    for index in range(5):
        task_id = state.create_task(task_type=TaskType.CLIENT_APP, run_id=1, space_id=None)
        request = build_message(1, SUPERLINK_NODE_ID, 2, data=bytes([index]))
        assert state.store_messages([request]) == [True]
        state.acknowledge_messages([request.object_id])
        reply = build_message(1, 2, SUPERLINK_NODE_ID, request.object_id)
        assert state.store_messages([reply]) == [True]
        state.cancel_messages(message_ids=[reply.object_id])
        assert state.finish_task(task_id, SubStatus.STOPPED, "")
    assert list(state.task_store) == [task_id]
    assert list(state.message_store) == [request.object_id, reply.object_id]


def test_executor_receives_a_task_once_its_message_is_downloaded(monkeypatch):
    monkeypatch.setattr(supernode, "_EXECUTOR_POLL_SECONDS", 60)
    state = BoundedNodeState(InMemoryObjectStore())
    task_id = state.create_task(task_type=TaskType.CLIENT_APP, run_id=1, space_id=None)
    request = AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
    message_downloaded = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(supernode.acquire_downloaded_task, message_downloaded, request, state)
        assert not wait([future], 0.1).done
        message_downloaded.set()
        assert future.result(30).task.task_id == task_id
    assert not message_downloaded.is_set()


def test_executor_stops_waiting_for_a_discarded_message(monkeypatch):
    monkeypatch.setattr(executor, "_MESSAGE_TIMEOUT_SECONDS", 0.05)
    client = SimpleNamespace(PullMessages=lambda _: PullAppMessagesResponse())
    assert executor._download_message(client, context=None) is None
