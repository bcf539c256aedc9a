"""Sends signed requests to many owners concurrently over a Flower Grid, and retries transient failures."""

import secrets
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import inf

from flwr.app import Message, Metadata
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid

from ucda.common.backoff import Backoff
from ucda.common.errors import MalformedError
from ucda.common.progress import logger
from ucda.common.protocol import bounded_parser, keys, messages
from ucda.common.protocol.generated import federation_pb2 as pb
from ucda.common.protocol.limits import Budget
from ucda.server.federation.directory import Federation
from ucda.server.owners.reply_receiver import ReplyReceiver

RpcSequence = Generator[pb.Request, pb.Reply, None]
"""A generator that yields one owner's requests and receives the reply to each."""

_MALFORMED_CODE = -1
_RETRY_INTERVAL_SECONDS = 3
_MAX_RETRY_INTERVAL_SECONDS = 60
_REFRESH_INTERVAL_SECONDS = 1


class OwnerError(Exception):
    """A failure that ends an owner's RPC sequence. `code` is a `pb.Failure` code or `_MALFORMED_CODE`."""

    def __init__(self, cause: str, code: int | None = None) -> None:
        super().__init__(cause)
        self.code = code

    @property
    def is_invalid_reply(self) -> bool:
        return self.code in (pb.Failure.NOT_FINITE, _MALFORMED_CODE)


@dataclass
class _PendingRequest:
    """An owner's current request, and its delivery state until the reply arrives."""

    owner_name: str
    rpc_sequence: RpcSequence
    request: pb.Request
    message_id: str = ""
    """Flower's message id while the request is in flight, and otherwise empty."""
    node_activation_time: str = ""
    """When the node connected. A node that reconnects has lost the request that it was processing."""
    send_time: float = -inf
    last_error: str = ""
    """The latest transient failure, or empty if there has been none."""
    first_error_time: float = inf


@dataclass(frozen=True)
class TransportConfig:
    envelope: pb.Request
    """The fields that every request repeats: the run's id and classes."""
    remote_owners: Mapping[str, str] | None
    """Each owner's key fingerprint at the start of the run, by name. None in local simulation."""
    get_timeouts: Callable[[], tuple[float, float]]
    """Returns the timeouts, in seconds, for an unavailable owner and for a reply."""
    count_traffic: Callable[[str, str, int, int], None] = lambda *_: None
    """Called for each reply with the owner's name, the request type, and the bytes sent and received."""
    check_cancelled: Callable[[], None] = lambda: None
    """Called before anything is sent. It raises an exception to stop the run."""
    report_waiting: Callable[[Mapping[str, str]], None] = lambda _: None
    """Called whenever the owners that hold the run up have changed, with each one's cause."""


def _compute_retry_interval(waited_seconds: float) -> float:
    """An approval can take days, and each retry adds a line to the owner's audit log."""
    return min(_MAX_RETRY_INTERVAL_SECONDS, max(_RETRY_INTERVAL_SECONDS, waited_seconds / 20))


class Transport:
    def __init__(self, grid: Grid, federation: Federation, config: TransportConfig) -> None:
        self.grid = grid
        self.federation = federation
        self._config = config
        self.is_remote = config.remote_owners is not None
        self._signing_key = keys.read_key(federation.key_file)
        self._reply_receiver = ReplyReceiver(grid) if self.is_remote else grid
        self._owner_fingerprints: dict[str, str] = {}
        self.online_nodes: dict[str, NodeInfo] = {}
        self._last_refresh_time = -inf

    def exchange_messages(
        self,
        rpc_sequences: Mapping[str, RpcSequence],
        on_error: Callable[[str, OwnerError], None],
        max_timeout: float = inf,
    ) -> None:
        """Run the owners' RPC sequences concurrently, each until it ends or fails.

        A failure is passed to `on_error` with the owner's name. `max_timeout` caps both timeouts.
        """
        pending_requests: dict[str, _PendingRequest] = {}
        backoff = Backoff(0.1)  # the SuperLink holds a poll until there is a reply

        def run_step(pending: _PendingRequest, step: Callable[..., None], *arguments: object) -> None:
            try:
                step(pending, *arguments)
            except OwnerError as error:
                del pending_requests[pending.owner_name]
                request_type = pending.request.WhichOneof("body")
                cause = f"did not complete the request '{request_type}': {error}"
                on_error(pending.owner_name, OwnerError(cause, error.code))
            except StopIteration:
                del pending_requests[pending.owner_name]

        for name, rpc_sequence in rpc_sequences.items():
            if (request := next(rpc_sequence, None)) is not None:
                pending_requests[name] = _PendingRequest(name, rpc_sequence, request)
        reported_causes: dict[str, str] = {}
        while pending_requests:
            self._config.check_cancelled()
            self.refresh_nodes()
            for pending in list(pending_requests.values()):
                run_step(pending, self._poll_request, max_timeout)
            # A reply is attributed to the request's recipient, regardless of the sender that it states.
            in_flight = {
                pending.message_id: pending for pending in pending_requests.values() if pending.message_id
            }
            replies = list(self._reply_receiver.pull_messages(in_flight))
            for reply in replies:
                if answered_request := in_flight.pop(reply.metadata.reply_to_message_id, None):
                    run_step(answered_request, self._handle_reply, reply)
            causes = {
                name: pending.last_error for name, pending in pending_requests.items() if pending.last_error
            }
            if causes != reported_causes:
                self._config.report_waiting(causes)
                reported_causes = causes
            if replies:
                backoff.reset()
            else:
                backoff.wait()

    def refresh_nodes(self) -> None:
        """Reload the registered owners and `online_nodes`, at most once per refresh interval."""
        if time.monotonic() - self._last_refresh_time < _REFRESH_INTERVAL_SECONDS:
            return
        self._owner_fingerprints = self.federation.owner_registry.read_fingerprints()
        if (owners := self._config.remote_owners) is not None:
            # A name that was registered again with a different key is a different owner.
            self._owner_fingerprints = dict(self._owner_fingerprints.items() & owners.items())
        nodes = {messages.compute_node_fingerprint(node): node for node in self.grid.get_nodes()}
        self.online_nodes = {
            name: nodes[fingerprint]
            for name, fingerprint in self._owner_fingerprints.items()
            if fingerprint in nodes
        }
        self._last_refresh_time = time.monotonic()

    def _poll_request(self, pending: _PendingRequest, max_timeout: float) -> None:
        """Send the request unless it is in flight, and raise OwnerError if a timeout has expired."""
        node = self.online_nodes.get(pending.owner_name)
        if pending.owner_name not in self._owner_fingerprints:
            raise OwnerError("it was removed from the roster")
        if node is None:
            self._record_error(pending, "it is not connected")
        elif pending.message_id and node.last_activated_at != pending.node_activation_time:
            self._record_error(pending, "its connection was interrupted")

        now = time.monotonic()
        offline_timeout, reply_timeout = (
            min(max_timeout, seconds) for seconds in self._config.get_timeouts()
        )
        if pending.message_id:
            # Local owners have no reply timeout, because their requests are queued behind each other.
            if now - pending.send_time > reply_timeout and self.is_remote:
                raise OwnerError(f"it sent no reply within {reply_timeout:g} s")
        elif pending.last_error and not self.is_remote:
            raise OwnerError(pending.last_error)
        elif now - pending.first_error_time > offline_timeout:
            raise OwnerError(f"{pending.last_error}, and the timeout of {offline_timeout:g} s has expired")
        elif node and now - pending.send_time > _compute_retry_interval(now - pending.first_error_time):
            pending.send_time = now
            pending.node_activation_time = node.last_activated_at
            pending.message_id = self._send_request(pending, node.node_id, reply_timeout)

    def _record_error(self, pending: _PendingRequest, cause: str) -> None:
        """Record a transient failure, after which the request is sent again."""
        if self.is_remote and cause != pending.last_error:
            logger.warning(f"Waiting for {pending.owner_name}: {cause}.")
        pending.message_id = ""
        pending.last_error = cause
        pending.first_error_time = min(pending.first_error_time, time.monotonic())

    def _send_request(self, pending: _PendingRequest, node_id: int, reply_timeout: float) -> str:
        """Sign and push the request. Return Flower's message id, or an empty string if there is none."""
        pending.request.ClearField("classes")
        pending.request.ClearField("left_out_classes")
        pending.request.MergeFrom(self._config.envelope)
        pending.request.protocol_version = messages.VERSION
        pending.request.request_id = secrets.token_hex(16)
        pending.request.recipient = self._owner_fingerprints[pending.owner_name]
        metadata = Metadata(
            run_id=self.grid.run.run_id,
            message_id="",
            src_node_id=SUPERLINK_NODE_ID,
            dst_node_id=node_id,
            reply_to_message_id="",
            group_id="",
            created_at=time.time(),
            ttl=reply_timeout + 60,  # so that the reply timeout expires before Flower's TTL
            message_type=messages.MESSAGE_TYPE,
            src_task_id=self.grid.run.primary_task_id,
        )
        content = messages.pack_record(messages.sign_request(pending.request, self._signing_key))
        message = Message(content, metadata=metadata)  # type: ignore[call-overload]
        return next(iter(self.grid.push_messages([message])), "")

    def _handle_reply(self, pending: _PendingRequest, message: Message) -> None:
        """Validate the reply in `message`, pass it to the RPC sequence and take the next request."""
        if message.has_error():  # the node controls the error's text, so it is never stored
            self._record_error(
                pending, f"the request was lost in transit (Flower error code {message.error.code})"
            )
            return
        request = pending.request
        data = messages.unpack_record(message.content)
        request_type = str(request.WhichOneof("body"))
        try:
            messages.check_message_size(data, messages.MAX_MESSAGE_BYTES)
            reply = bounded_parser.parse_message(pb.Reply, data)
            if reply.protocol_version != messages.VERSION:
                raise OwnerError(messages.describe_version_mismatch(messages.VERSION, reply.protocol_version))
            if reply.HasField("failure"):
                cause = messages.FAILURE_TEXT.get(reply.failure.code, "it reported an unknown failure code")
                if reply.failure.code not in messages.TRANSIENT_FAILURES:
                    raise OwnerError(cause, reply.failure.code)
                self._record_error(pending, cause)
                return
            expected_header = (request.request_id, messages.REPLY_TYPES[request_type])
            if (reply.request_id, reply.WhichOneof("body")) != expected_header:
                raise MalformedError("the reply to another request")
            self._config.count_traffic(pending.owner_name, request_type, request.ByteSize(), len(data))
            if reply.HasField("budget") and request_type in ("describe", "close"):
                with suppress(OSError):  # a full disk is reported by the stage that it stops
                    self.federation.write_budget(request.recipient, Budget.from_message(reply.budget))
            if pending.last_error:
                logger.info(f"{pending.owner_name} has replied.")
            pending.message_id = ""
            pending.send_time = -inf
            pending.last_error = ""
            pending.first_error_time = inf
            pending.request = pending.rpc_sequence.send(reply)
        except MalformedError as error:
            raise OwnerError(f"it sent {error}", _MALFORMED_CODE) from error
