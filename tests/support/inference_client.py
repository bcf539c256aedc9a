"""A gRPC client for the inference service."""

import io

import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc
from PIL import Image

from ucda.common.protocol.generated import inference_pb2 as pb
from ucda.server.serving.grpc_service import SERVICE_NAME

SEGMENT_PATH = f"/{SERVICE_NAME}/Segment"


def create_segment_stub(channel):
    return channel.unary_unary(SEGMENT_PATH, pb.SegmentRequest.SerializeToString, pb.SegmentReply.FromString)


def create_describe_stub(channel):
    return channel.unary_unary(
        f"/{SERVICE_NAME}/Describe", pb.DescribeRequest.SerializeToString, pb.Description.FromString
    )


def build_grey_request(grey_level, size=(32, 32)):
    """Return a request for a uniform image of `size`, (width, height)."""
    buffer = io.BytesIO()
    Image.new("RGB", size, (grey_level,) * 3).save(buffer, "PNG")
    return pb.SegmentRequest(image=buffer.getvalue())


def decode_reply_mask(reply):
    return np.array(Image.open(io.BytesIO(reply.mask)))


def get_health_status(channel):
    stub = health_pb2_grpc.HealthStub(channel)
    return stub.Check(health_pb2.HealthCheckRequest(), timeout=90, wait_for_ready=True).status
