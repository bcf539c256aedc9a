"""Parsing protobuf from an untrusted party, within memory limits."""

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.internal.decoder import _DecodeVarint as read_varint  # type: ignore[attr-defined]
from google.protobuf.message import DecodeError, Message

from ucda.common.errors import MalformedError

# A two-byte empty submessage takes about fifty bytes of memory, so only `bytes` fields may be large.
_MAX_FIELD_COUNT = 20_000
_MAX_STRUCTURE_BYTES = 2**20

_WIRE_TYPE_VARINT = 0
_WIRE_TYPE_LENGTH_DELIMITED = 2
_FIXED_BYTES_BY_WIRE_TYPE = {1: 8, 5: 4}


def parse_message[Parsed: Message](message_type: type[Parsed], data: bytes) -> Parsed:
    """Parse `data`, or raise MalformedError if it is invalid or exceeds the field limits."""
    try:
        _check_field_limits(message_type.DESCRIPTOR, memoryview(data))  # type: ignore[arg-type]
        return message_type.FromString(data)
    except (DecodeError, LookupError) as error:
        raise MalformedError("bytes that are not a protocol message") from error


def _check_field_limits(root_descriptor: Descriptor, data: memoryview) -> None:
    """Scan the wire format, bounding the field count and the total length of fields other than `bytes`."""
    field_count = 0
    structure_bytes = 0
    pending_messages = [(root_descriptor, data)]
    while pending_messages:
        descriptor, data = pending_messages.pop()
        offset = 0
        while offset < len(data):
            tag, offset = read_varint(data, offset)
            wire_type = tag & 7
            if wire_type == _WIRE_TYPE_VARINT:
                _, offset = read_varint(data, offset)
            elif wire_type == _WIRE_TYPE_LENGTH_DELIMITED:
                length, offset = read_varint(data, offset)
                field = descriptor.fields_by_number.get(tag >> 3)
                if field and field.message_type:
                    pending_messages.append((field.message_type, data[offset : offset + length]))
                elif not field or field.type != FieldDescriptor.TYPE_BYTES:
                    structure_bytes += length
                offset += length
            else:
                offset += _FIXED_BYTES_BY_WIRE_TYPE[wire_type]
            field_count += 1
            if field_count > _MAX_FIELD_COUNT or structure_bytes > _MAX_STRUCTURE_BYTES:
                raise MalformedError("a message with too many or too long fields")
