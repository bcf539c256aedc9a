import time

from flwr.app import Message, Metadata
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.proto.fleet_pb2 import PushMessagesRequest
from flwr.supercore.inflatable.inflatable_object import get_object_tree

from ucda.common.protocol import messages


def build_message(run_id, source_node_id, destination_node_id, reply_to_id="", data=b"data"):
    ttl = 30 if reply_to_id else 600
    metadata = Metadata(
        run_id, "", source_node_id, destination_node_id, reply_to_id, "", time.time(), ttl, "query"
    )
    message = Message(messages.pack_record(data), metadata=metadata)
    metadata.__dict__["_message_id"] = message.object_id
    return message


def build_push(caller_node_id, message):
    return PushMessagesRequest(
        node={"node_id": caller_node_id},
        messages_list=[message_to_proto(remove_content_from_message(message))],
        message_object_trees=[get_object_tree(message)],
    )
