"""The SuperLink's in-memory state, and its check of each reply. It uses Flower's private API."""

import threading
import time
from typing import Any

from flwr.app import Message
from flwr.common.constant import SUPERLINK_NODE_ID, Status
from flwr.proto.fleet_pb2 import PushMessagesRequest, PushMessagesResponse
from flwr.proto.message_pb2 import ObjectTree
from flwr.server.superlink.linkstate import InMemoryLinkState
from flwr.supercore.constant import NodeStatus
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.superlink.servicer.fleet import fleet_handlers

from ucda.common.patching import replace_attributes
from ucda.common.protocol.bounded_download import is_within_bounds

MAX_FINISHED_RUNS = 20
_MAX_HEADER_BYTES = 2**14
_NODE_POLL_SECONDS = 3
_COORDINATOR_POLL_SECONDS = 1  # between its polls, the coordinator checks its timeouts and for a cancellation
_UPLOAD_WAIT_SECONDS = 0.5
# Each poll that waits occupies one of the web server's 40 threads.
_MAX_WAITING_POLLS = 16
_push_messages = fleet_handlers.push_messages


class BoundedLinkState(InMemoryLinkState):
    """Flower's in-memory state, with a limit on the finished runs that it retains."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # With one lock, a reply is checked and stored atomically, and no order of acquisition can deadlock.
        replace_attributes(
            self,
            _lock_object_push_sessions=self.lock,
            lock_message_store=self.lock,
            lock_task_store=self.lock,
        )
        self.reply_ids_by_request: dict[str, str] = {}
        self._message_stored = threading.Condition(self.lock)
        self._waiting_poll_count = 0
        self._latest_uploads: dict[int, tuple[ObjectTree, float]] = {}
        """For each recipient, its latest message's objects, and until when a poll waits for them."""

    def store_message_and_object_tree(
        self, message: Message, object_tree: ObjectTree, session_id: str
    ) -> tuple[bool, list[str]]:
        with self._message_stored:
            # A node may push its reply again, which must not prolong the coordinator's wait.
            is_new = message.metadata.message_id not in self.message_store
            is_stored, missing_ids = super().store_message_and_object_tree(message, object_tree, session_id)
            if is_new and is_stored:
                deadline = time.monotonic() + _UPLOAD_WAIT_SECONDS
                self._latest_uploads[message.metadata.dst_node_id] = (object_tree, deadline)
            self._message_stored.notify_all()
            return is_stored, missing_ids

    def get_messages(self, **filters: Any) -> list[Message]:
        """Wait briefly for a message, because frequent polls would take CPU time from the models."""
        list_messages = super().get_messages
        recipient_id = filters.get("dst_node_id", SUPERLINK_NODE_ID)
        timeout = _COORDINATOR_POLL_SECONDS if recipient_id == SUPERLINK_NODE_ID else _NODE_POLL_SECONDS

        def list_uploaded_messages() -> list[Message]:
            while self._is_uploading(recipient_id):  # the recipient would poll for each missing object
                self._message_stored.wait(0.02)
            return list_messages(**filters)

        with self._message_stored:
            if self._waiting_poll_count >= _MAX_WAITING_POLLS:
                return list_messages(**filters)
            self._waiting_poll_count += 1
            try:
                return self._message_stored.wait_for(list_uploaded_messages, timeout)
            finally:
                self._waiting_poll_count -= 1

    def _is_uploading(self, recipient_id: int) -> bool:
        tree, deadline = self._latest_uploads.get(recipient_id, (ObjectTree(), 0))
        return time.monotonic() < deadline and any(
            self.object_store.get(node.object_id) == b"" for node in iterate_object_tree(tree)
        )

    def create_node(
        self, owner_aid: str, owner_name: str, public_key: bytes, *arguments: Any, **options: Any
    ) -> int:
        """Register a node. Unlike Flower's method, accept a key that was unregistered earlier."""
        with self.lock:
            node = self.nodes.get(self.node_public_key_to_node_id.get(public_key, 0))
            if node and node.status == NodeStatus.UNREGISTERED:
                del self.node_public_key_to_node_id[public_key]
            return super().create_node(owner_aid, owner_name, public_key, *arguments, **options)

    def activate_node(self, node_id: int, heartbeat_interval: float) -> bool:
        """Drop the node's pending requests. The coordinator sends them again, so they would accumulate."""
        with self.lock:
            if is_activated := super().activate_node(node_id, heartbeat_interval):
                self.cancel_messages(message_ids=list(self.pending_message_ids_by_dst.get(node_id, ())))
            return is_activated

    def create_run(self, *arguments: Any, **options: Any) -> int:
        """Create a run, after deleting all finished runs' messages and all but the latest ones' records."""
        finished_runs = self.get_run(statuses=[Status.FINISHED], order_by="pending_at", ascending=False)
        for index, run in enumerate(finished_runs):
            self.cleanup_run(run.run_id)
            if index >= MAX_FINISHED_RUNS:
                self._delete_run(run.run_id, run.series_id)
        return super().create_run(*arguments, **options)

    def cleanup_run(self, run_id: int) -> None:
        """Also delete the metadata of the run's messages, which Flower would retain indefinitely."""
        with self.lock:
            super().cleanup_run(run_id)
            for message_id, record in list(self.message_store.items()):
                if record.metadata.run_id == run_id:
                    del self.message_store[message_id]
                    self.reply_ids_by_request.pop(message_id, None)

    def _delete_run(self, run_id: int, series_id: int) -> None:
        with self.lock:
            del self.run_ids[run_id]
            for run_ids in self.flwr_aid_to_run_ids.values():
                run_ids.discard(run_id)
            for task_id in [key for key, task in self.task_store.items() if task.run_id == run_id]:
                del self.task_store[task_id]
                self.task_logs.pop(task_id, None)
            self.task_event_store.pop(run_id, None)
            self.run_series_store.pop(series_id, None)
            self.run_series_context_store.pop(series_id, None)


def _is_expected_reply(request: PushMessagesRequest, state: BoundedLinkState) -> bool:
    """Return whether `request` is the only reply, within the bounds, to a message addressed to its sender."""
    if (len(request.messages_list), len(request.message_object_trees)) != (1, 1):
        return False
    header = request.messages_list[0]
    metadata = header.metadata
    tree = request.message_object_trees[0]
    instruction = state.message_store.get(metadata.reply_to_message_id)
    earlier_reply_id = state.reply_ids_by_request.get(metadata.reply_to_message_id)
    return (
        instruction is not None
        # Flower has authenticated `request.node`.
        and instruction.metadata.dst_node_id == metadata.src_node_id == request.node.node_id
        and (metadata.run_id, metadata.dst_node_id) == (instruction.metadata.run_id, SUPERLINK_NODE_ID)
        and tree.object_id == metadata.message_id
        and (
            tree.object_id == earlier_reply_id
            if earlier_reply_id
            else tree.object_id not in state.message_store
        )
        and request.ByteSize() <= _MAX_HEADER_BYTES
        and not header.content.items
        and is_within_bounds(tree)
        # A reference to a stored object must not add to that object's tree, or conceal its size.
        and all(
            state.object_store.get_object_tree(node.object_id) == node
            for node in iterate_object_tree(tree)
            if node.object_id in state.object_store
        )
    )


def push_expected_reply(request: PushMessagesRequest, state: BoundedLinkState) -> PushMessagesResponse:
    """Store an expected reply. Drop any other message without an error, as Flower drops a late reply."""
    with state.lock:
        if not _is_expected_reply(request, state):
            return PushMessagesResponse()
        metadata = request.messages_list[0].metadata
        state.reply_ids_by_request[metadata.reply_to_message_id] = metadata.message_id
        response = _push_messages(request, state)
        if not response.objects_to_push:
            state._cleanup_push_session(response.session_id, cleanup_messages=False)
        return response
