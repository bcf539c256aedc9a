"""A Flower Grid inside this process, for local simulation."""

from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import count
from typing import Self

from flwr.app import Context, Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.run import Run as FlowerRun

from ucda.clients.owner import OwnerConfig
from ucda.clients.source import OwnerCache, create_app
from ucda.common.models.device import Device
from ucda.common.protocol import keys

_FLOWER_RUN_ID = 1


@dataclass(frozen=True)
class LocalNode:
    config: OwnerConfig
    public_key: keys.PublicKey
    device: Device


class LocalGrid(Grid):
    """Owners on different GPUs run in parallel. Those on one device run a stage one after another."""

    def __init__(self, nodes: Sequence[LocalNode]) -> None:
        self._nodes = dict(enumerate(nodes, SUPERLINK_NODE_ID + 1))
        self._devices = list(dict.fromkeys(node.device for node in nodes))
        self._owner_cache: OwnerCache = {}
        self._client_app = create_app(self._owner_cache)
        self._run = FlowerRun.create_empty(_FLOWER_RUN_ID)
        self._pending_messages: dict[str, Message] = {}
        self._message_ids = count()
        self._last_nodes: dict[Device, LocalNode] = {}
        self._reply_futures: dict[Device, Future[Message]] = {}
        self._executor = ThreadPoolExecutor(max(1, len(self._devices)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown()
        self._owner_cache.clear()  # a notebook keeps the last traceback, and this grid with it

    def set_run(self, run: FlowerRun) -> None:
        self._run = run

    @property
    def run(self) -> FlowerRun:
        return self._run

    def get_node_ids(self) -> list[int]:
        return list(self._nodes)

    def get_nodes(self) -> list[NodeInfo]:
        return [
            NodeInfo(node_id=node_id, public_key=public_key_to_bytes(node.public_key))
            for node_id, node in self._nodes.items()
        ]

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        messages_by_id = {str(next(self._message_ids)): message for message in messages}
        for message_id, message in messages_by_id.items():
            message.metadata.__dict__["_message_id"] = message_id  # as Flower's own grids set it
        self._pending_messages |= messages_by_id
        return list(messages_by_id)

    def pull_messages(self, reply_to_message_ids: Iterable[str]) -> list[Message]:  # type: ignore[override]
        requested_ids = set(reply_to_message_ids)
        futures = self._reply_futures
        for device in self._devices:
            if device not in futures and (message := self._pop_next_message(device, requested_ids)):
                if len(self._devices) == 1:  # in this thread, so that Ctrl-C stops it at once
                    return [self.deliver_message(message)]
                futures[device] = self._executor.submit(self.deliver_message, message)
        done = wait(futures.values(), return_when=FIRST_COMPLETED).done
        return [futures.pop(device).result() for device, future in list(futures.items()) if future in done]

    def _pop_next_message(self, device: Device, requested_ids: set[str]) -> Message | None:
        """Prefer the owner that used `device` last. If another gets a GPU, unload the previous model."""
        recipients = {
            message_id: node
            for message_id, message in self._pending_messages.items()
            if message_id in requested_ids
            and (node := self._nodes[message.metadata.dst_node_id]).device == device
        }
        if not recipients:
            return None
        last_node = self._last_nodes.get(device)
        message_id, recipient = min(recipients.items(), key=lambda item: item[1] is not last_node)
        if device.is_cuda and last_node and recipient is not last_node:
            self._owner_cache.pop(last_node.config, None)
        self._last_nodes[device] = recipient
        return self._pending_messages.pop(message_id)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        message_ids = self.push_messages(messages)
        return [reply for message_id in message_ids for reply in self.pull_messages([message_id])]

    def deliver_message(self, message: Message) -> Message:
        node_id = message.metadata.dst_node_id
        node = self._nodes[node_id]
        context = Context(_FLOWER_RUN_ID, node_id, dict(vars(node.config)), RecordDict(), run_config={})
        with node.device.make_current():
            return self._client_app(message, context)
