"""The decoders' peak memory on oversized input, measured in a separate process."""

import subprocess
import sys

# Prints the increase of the peak resident set size in KiB.
MEASUREMENT_SCRIPT = """
import resource, sys, zstandard
from ucda.common.data import codec
from ucda.common.errors import MalformedError
from ucda.common.protocol.bounded_parser import parse_message
from ucda.common.protocol.generated import federation_pb2 as pb

empty_items = b"\\x0a\\x00" * 2**23
compressor = zstandard.ZstdCompressor().compressobj(size=2**31)
compressed_zeros = b"".join(compressor.compress(bytes(2**20)) for _ in range(2**11)) + compressor.flush()
header = codec._HEADER.pack(0, 1)
reply = b"\\x62\\x80\\x80\\x80\\x08" + empty_items
request = b"\\x22\\x00" * 2**23
initial_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for decode_input in (
    lambda: parse_message(pb.Reply, reply),
    lambda: parse_message(pb.Request, request),
    lambda: codec.decode_logits(header + compressed_zeros, 19, (128, 256)),
    lambda: codec.decode_supervision(compressed_zeros, 19, (128, 256)),
):
    try:
        decode_input()
        sys.exit("the input was accepted, expected MalformedError")
    except MalformedError:
        pass
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_peak)
"""


def test_decompression_bombs_are_rejected_in_bounded_memory():
    """The inputs are eight million empty protobuf fields, and 2 GiB of compressed zeros."""
    assert int(subprocess.check_output([sys.executable, "-c", MEASUREMENT_SCRIPT])) < 32 * 1024
