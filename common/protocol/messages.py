"""Limits, signing and validation for proto/federation.proto, and its encapsulation in Flower messages."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from flwr.app import Array, ArrayRecord, RecordDict
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.primitives.asymmetric import bytes_to_public_key
from flwr.supercore.version import package_version

from ucda.common.data.classes import ClassSet
from ucda.common.errors import MalformedError
from ucda.common.protocol import bounded_parser, keys
from ucda.common.protocol.generated import federation_pb2 as pb

VERSION = 1
MESSAGE_TYPE = "query"
SHARD_BYTES = 16 * 2**20
SHARD_IMAGES = 32
MAX_MESSAGE_BYTES = 64 * 2**20
_MAX_CLASS_BYTES = 2**17

# An owner's name becomes a directory name at the coordinator.
OWNER_NAME = re.compile(r"\w[\w .-]{0,63}")
MAX_LICENCE_LENGTH = 200
MAX_PURPOSE_LENGTH = 1000
OWNER_NAME_RULE = "use up to 64 letters, digits, spaces and . _ -, starting with a letter or digit."

REPLY_TYPES = {
    "describe": "description",
    "put_images": "acknowledgement",
    "predict": "predictions",
    "put_supervision": "acknowledgement",
    "refine": "progress",
    "close": "acknowledgement",
}

FAILURE_TEXT = {
    pb.Failure.INTERNAL: "it had an internal error",
    pb.Failure.PROTOCOL_VERSION: "it uses a different protocol version",
    pb.Failure.BAD_REQUEST: "it rejected the request as malformed",
    pb.Failure.SOURCE: "its model did not load or fit in memory, has changed, or does not match the classes",
    pb.Failure.MISSING_STATE: "it no longer has this run's images, supervision or refined model",
    pb.Failure.NOT_FINITE: "its model produced NaN or infinity",
    pb.Failure.DOES_NOT_REFINE: "it does not refine",
    pb.Failure.STORAGE: "it could not write to its disk",
    pb.Failure.UNSIGNED: "it does not know this coordinator's key; it needs this federation's invitation",
    pb.Failure.POLICY: "its policy refused the request",
    pb.Failure.AWAITING_APPROVAL: "it has not approved the run",
    pb.Failure.DECLINED: "it declined the run",
    pb.Failure.PAUSED: "it has paused its node",
}
TRANSIENT_FAILURES = (pb.Failure.STORAGE, pb.Failure.AWAITING_APPROVAL, pb.Failure.PAUSED)

_RECORD_KEY = "ucda"


def derive_owner_name(file_name: str) -> str:
    """Return a valid owner name that resembles `file_name`, or "" if that has no usable character."""
    return re.sub(r"[^A-Za-z0-9_-]+", "-", file_name).strip("_-")[:40]


def describe_version_mismatch(coordinator_version: int, node_version: int) -> str:
    older_side = "node" if node_version < coordinator_version else "coordinator"
    return (
        f"the coordinator uses protocol version {coordinator_version} and the node version {node_version}, "
        f"so upgrade ucda on the {older_side}"
    )


class UnsignedError(Exception):
    """The coordinator did not sign the request for this owner."""


def pack_record(data: bytes) -> RecordDict:
    """Wrap `data` in an Array, the only record type that Flower sends in chunks."""
    array = Array(dtype="uint8", shape=(len(data),), stype="protobuf", data=data)
    return RecordDict({_RECORD_KEY: ArrayRecord({_RECORD_KEY: array})})


def unpack_record(content: RecordDict) -> bytes:
    """Return the bytes from `pack_record`, or b"" (which is malformed) if the message is not from ucda."""
    array = content.array_records.get(_RECORD_KEY, ArrayRecord()).get(_RECORD_KEY)
    return b"" if array is None else array.data


def compute_node_fingerprint(node: NodeInfo) -> str:
    return keys.compute_fingerprint(bytes_to_public_key(node.public_key))


def sign_request(request: pb.Request, key: keys.PrivateKey) -> bytes:
    data = request.SerializeToString()
    return pb.SignedRequest(request=data, signature=keys.sign_bytes(key, data)).SerializeToString()


def verify_request(data: bytes, coordinator_key: keys.PublicKey, recipient: str) -> pb.Request:
    """Parse a SignedRequest, and check that the coordinator signed it for the fingerprint `recipient`."""
    check_message_size(data, MAX_MESSAGE_BYTES)
    signed_request = bounded_parser.parse_message(pb.SignedRequest, data)
    if not keys.is_signature_valid(coordinator_key, signed_request.request, signed_request.signature):
        raise UnsignedError("not signed with the coordinator's key from the invitation")
    request = bounded_parser.parse_message(pb.Request, signed_request.request)
    if request.recipient != recipient:
        raise UnsignedError("signed for another owner")
    return request


def check_message_size(data: bytes, max_bytes: int) -> None:
    if not 0 < len(data) <= max_bytes:
        raise MalformedError(f"a message that exceeds its size bound ({max_bytes} bytes) or is not from ucda")


def check_shard_ids(image_ids: Sequence[int]) -> None:
    if not 0 < len(set(image_ids)) == len(image_ids) <= SHARD_IMAGES:
        raise MalformedError(f"a shard with no image, a duplicate image id, or over {SHARD_IMAGES} images")


def pack_classes(classes: ClassSet) -> list[pb.TargetClass]:
    return [pb.TargetClass(name=name, merges=classes.merges.get(name)) for name in classes.classes]


def unpack_classes(request: pb.Request) -> ClassSet:
    target_classes = request.classes
    left_out = list(request.left_out_classes)
    byte_count = sum(target_class.ByteSize() for target_class in target_classes) + sum(map(len, left_out))
    if byte_count > _MAX_CLASS_BYTES:
        raise MalformedError(f"class names that exceed their size bound ({_MAX_CLASS_BYTES} bytes)")
    merges = {target_class.name: list(target_class.merges) for target_class in target_classes}
    names = [target_class.name for target_class in target_classes]
    return ClassSet(classes=names, merges=merges, left_out=left_out)


def split_into_shards(image_ids: Iterable[int], get_byte_count: Callable[[int], int]) -> Iterator[list[int]]:
    """Yield consecutive ids within SHARD_BYTES and SHARD_IMAGES. An oversized image gets its own shard."""
    shard: list[int] = []
    shard_bytes = 0
    for image_id in image_ids:
        image_bytes = get_byte_count(image_id)
        if shard and (shard_bytes + image_bytes > SHARD_BYTES or len(shard) == SHARD_IMAGES):
            yield shard
            shard = []
            shard_bytes = 0
        shard.append(image_id)
        shard_bytes += image_bytes
    if shard:
        yield shard


PROTOCOL_HEADER = "X-Ucda-Protocol"
FLOWER_HEADER = "X-Flower-Version"
FLOWER_VERSION = package_version
