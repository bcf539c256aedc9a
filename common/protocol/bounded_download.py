"""Downloading a Flower message's content within size limits, through Flower's private API.

Flower's own download blocks for minutes on an interrupted upload, and expands repeated chunks without limit.
"""

import json
from collections.abc import Callable
from itertools import islice
from math import ceil

from flwr.app import Array, Error, Message, RecordDict
from flwr.app.message.arraychunk import ArrayChunk
from flwr.common.constant import FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE, ErrorCode
from flwr.common.serde import metadata_from_proto
from flwr.proto.message_pb2 import Message as Header
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable.inflatable_object import get_object_body, iterate_object_tree
from flwr.supercore.inflatable.inflatable_utils import ObjectPullError, ObjectUnavailableError

from ucda.common.protocol import messages

MAX_OBJECT_BYTES = 6 * 2**20
_MAX_CHUNKS = ceil(messages.MAX_MESSAGE_BYTES / FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE)
_WRAPPER_OBJECT_COUNT = 4  # Message, RecordDict, ArrayRecord and Array
_MAX_ARRAY_HEADER_BYTES = 4096


def is_within_bounds(tree: ObjectTree) -> bool:
    """Return whether `tree` has no more objects than a message of the maximum size."""
    max_object_count = _WRAPPER_OBJECT_COUNT + _MAX_CHUNKS
    return len(list(islice(iterate_object_tree(tree), max_object_count + 1))) <= max_object_count


class BoundedDownload:
    """The non-blocking download of one message. `pull_object` returns the bytes for an object id."""

    def __init__(self, header: Header, tree: ObjectTree, pull_object: Callable[[str], bytes]) -> None:
        self._header = header
        self.tree = tree
        self._pull_object = pull_object
        self._objects: dict[str, bytes] = {}

    def poll_message(self) -> Message | None:
        """Return the message, or None while objects are pending. Its content is empty if over a limit."""
        if self._header.HasField("error"):
            return self._build_message(Error(self._header.error.code))
        if not is_within_bounds(self.tree):
            return self._build_message(RecordDict())
        try:
            for node in iterate_object_tree(self.tree):
                if node.object_id not in self._objects:
                    self._objects[node.object_id] = self._pull_object(node.object_id)
        except ObjectUnavailableError:
            return None
        except ObjectPullError:
            return self._build_message(Error(ErrorCode.UNKNOWN))
        try:
            return self._build_message(messages.pack_record(self._assemble_array()))
        except (ValueError, LookupError, TypeError, RecursionError):
            return self._build_message(RecordDict())

    def _assemble_array(self) -> bytes:
        """Return the data of the message's single Array, joined from the downloaded chunks."""
        array_node = self.tree
        for _ in range(_WRAPPER_OBJECT_COUNT - 1):
            (array_node,) = array_node.children
        array_header = self._objects[array_node.object_id]
        if len(array_header) > _MAX_ARRAY_HEADER_BYTES:
            raise ValueError
        if len(json.loads(get_object_body(array_header, Array))["arraychunk_ids"]) > _MAX_CHUNKS:
            raise ValueError
        chunk_ids = [chunk.object_id for chunk in array_node.children]
        return Array.inflate(
            array_header, {chunk_id: ArrayChunk.inflate(self._objects[chunk_id]) for chunk_id in chunk_ids}
        ).data

    def _build_message(self, body: RecordDict | Error) -> Message:
        return Message(body, metadata=metadata_from_proto(self._header.metadata))  # type: ignore[call-overload]
