"""Downloads replies from a SuperLink in such a way that no owner can stall or flood the coordinator.

It replaces `Grid.pull_messages`, and uses Flower's private API.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING, cast

from flwr.app import Message
from flwr.proto.recorddict_pb2 import StringList
from flwr.proto.runtime_pb2 import PullAppMessagesRequest
from flwr.serverapp import Grid
from flwr.supercore.inflatable.inflatable_protobuf_utils import (
    make_confirm_message_received_fn_protobuf,
    make_pull_object_fn_protobuf,
)

from ucda.common.protocol.bounded_download import BoundedDownload

if TYPE_CHECKING:  # the import takes most of a second, and local simulation does not need it
    from flwr.superlink.grid import HttpGrid


class ReplyReceiver:
    def __init__(self, grid: Grid) -> None:
        """`grid` is the one that Flower gives a deployed ServerApp."""
        http_grid = cast("HttpGrid", grid)
        self._client = http_grid._runtime_client
        node = http_grid.node
        run_id = grid.run.run_id
        self._pull_object = make_pull_object_fn_protobuf(self._client.PullObject, node, run_id)
        self._delete_message = make_confirm_message_received_fn_protobuf(
            self._client.ConfirmMessageReceived, node, run_id
        )
        self._downloads: dict[str, BoundedDownload] = {}

    def pull_messages(self, message_ids: Collection[str]) -> list[Message]:
        """Advance the downloads of the replies to `message_ids`, and return the completed replies."""
        self._downloads = {
            message_id: download
            for message_id, download in self._downloads.items()
            if message_id in message_ids
        }
        self._start_downloads(message_ids)
        messages = []
        for message_id, download in list(self._downloads.items()):
            if message := download.poll_message():
                messages.append(message)
                self._delete_message(self._downloads.pop(message_id).tree.object_id)
        return messages

    def _start_downloads(self, message_ids: Collection[str]) -> None:
        """A reply to an abandoned request is left to expire: deleting it during its upload stops the node."""
        request = PullAppMessagesRequest(reply_to_message_ids=StringList(vals=message_ids))
        response = self._client.PullMessages(request)
        for header, tree in zip(response.messages_list, response.message_object_trees, strict=True):
            self._downloads.setdefault(
                header.metadata.reply_to_message_id, BoundedDownload(header, tree, self._pull_object)
            )
