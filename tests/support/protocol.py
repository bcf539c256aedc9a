"""Sending requests to an owner, and intercepting the messages of a local simulation."""

from ucda.clients.owner import Owner, OwnerConfig
from ucda.common.protocol import keys, messages
from ucda.common.protocol.generated import federation_pb2 as pb
from ucda.simulation.local_grid import LocalGrid


class OwnerHarness:
    """An owner, and the coordinator's key to sign its requests with."""

    def __init__(self, source_file, state_directory, classes):
        self.coordinator_key = keys.generate_key()
        self.classes = classes
        self.state_directory = state_directory
        public_key = keys.format_public_key(self.coordinator_key.public_key())
        self.config = OwnerConfig(str(source_file), str(state_directory), public_key, "me")
        self.restart_owner()

    def restart_owner(self):
        self.owner = Owner(self.config)

    def build_request(self, **fields):
        envelope = {
            "protocol_version": messages.VERSION,
            "run_id": "a" * 32,
            "request_id": "r",
            "recipient": "me",
        }
        return pb.Request(**envelope | fields, classes=messages.pack_classes(self.classes))

    def send_bytes(self, data):
        return pb.Reply.FromString(self.owner.handle_request(data))

    def send_request(self, **fields):
        return self.send_bytes(messages.sign_request(self.build_request(**fields), self.coordinator_key))


def get_failure_code(reply):
    return pb.Failure.Code.Name(reply.failure.code) if reply.HasField("failure") else None


def intercept_messages(monkeypatch, callback):
    """Call `callback(request, reply, reply_message)` after each local delivery. It may modify `reply`."""
    deliver_message = LocalGrid.deliver_message

    def deliver_and_intercept(grid, message):
        reply_message = deliver_message(grid, message)
        reply = pb.Reply.FromString(messages.unpack_record(reply_message.content))
        signed_request = pb.SignedRequest.FromString(messages.unpack_record(message.content))
        callback(pb.Request.FromString(signed_request.request), reply, reply_message)
        reply_message.content = messages.pack_record(reply.SerializeToString())
        return reply_message

    monkeypatch.setattr(LocalGrid, "deliver_message", deliver_and_intercept)
