"""`ucda serve` as a separate process, on loopback."""

import signal
import subprocess
import sys

import grpc
import numpy as np
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckResponse

import ucda
from tests.support.inference_client import (
    build_grey_request,
    create_describe_stub,
    create_segment_stub,
    decode_reply_mask,
    get_health_status,
)
from ucda.common.protocol.generated import inference_pb2 as pb
from ucda.common.supervisor import find_free_port
from ucda.server.federation.certificates import Certificates

TOKEN = "0123456789abcdef"
CHANNEL_OPTIONS = [("grpc.max_reconnect_backoff_ms", 500)]
BLOCKING_SERVER_SCRIPT = """
import time

from ucda.api.predictor import Predictor
from ucda.cli.main import main
from ucda.server.serving import grpc_service

def block_after_warm_up(predictor, images, paths=None):
    if images[0].size != (64, 64):
        print("busy", flush=True)
        time.sleep(600)
    return [None]

grpc_service.SHUTDOWN_GRACE_SECONDS = 0.5
Predictor.predict_batch = block_after_warm_up
main()
"""


def test_sigterm_does_not_wait_for_a_batch_past_the_grace_period(sources):
    address = f"127.0.0.1:{find_free_port()}"
    command = [sys.executable, "-c", BLOCKING_SERVER_SCRIPT, "serve", sources["ucda"], "--listen", address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel:
                call = create_segment_stub(channel).future(build_grey_request(0), wait_for_ready=True)
                assert process.stdout.readline() == "busy\n"
                process.terminate()
                assert process.wait(30) == 0
                assert call.code() != StatusCode.OK
        finally:
            process.kill()


def test_run_is_served_over_tls_until_sigterm(finished_run, images, tmp_path, camvid11):
    certificates = Certificates(tmp_path)
    certificates.create("localhost")
    (tmp_path / "token").write_text(f"{TOKEN}\r\n")
    address = f"127.0.0.1:{find_free_port()}"
    command = [sys.executable, "-m", "ucda", "serve", finished_run, "--listen", address]
    command += ["--certificate", certificates.server_certificate_file, "--key", certificates.server_key_file]
    command += ["--token-file", tmp_path / "token"]
    process = subprocess.Popen(command)
    try:
        credentials = grpc.ssl_channel_credentials(certificates.authority_certificate_file.read_bytes())
        with grpc.secure_channel(address, credentials, CHANNEL_OPTIONS) as channel:
            assert get_health_status(channel) == HealthCheckResponse.SERVING
            segment_stub = create_segment_stub(channel)
            request = pb.SegmentRequest(image=(images / "b.JPG").read_bytes())
            for invalid_metadata in ([], [("authorization", "Bearer invalid")]):
                call = segment_stub.future(request, metadata=invalid_metadata)
                assert call.code() == StatusCode.UNAUTHENTICATED
            metadata = [("authorization", f"Bearer {TOKEN}")]
            expected_mask = ucda.load_model(finished_run).predict_mask(images / "b.JPG")
            assert np.array_equal(decode_reply_mask(segment_stub(request, metadata=metadata)), expected_mask)
            description = create_describe_stub(channel)(pb.DescribeRequest(), metadata=metadata)
            assert tuple(entry.name for entry in description.classes) == camvid11.classes
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0
    finally:
        process.kill()
