"""Exit with a non-zero code unless the server that serve.sh starts reports the status SERVING."""

from pathlib import Path

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

channel = grpc.secure_channel(
    "127.0.0.1:50051", grpc.ssl_channel_credentials(Path("server.crt").read_bytes())
)
raise SystemExit(
    HealthStub(channel).Check(HealthCheckRequest(), timeout=5).status != HealthCheckResponse.SERVING
)
