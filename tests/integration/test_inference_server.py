"""The gRPC inference server, in this process and on loopback."""

import threading
import time
from contextlib import contextmanager
from unittest.mock import Mock

import grpc
import numpy as np
import pytest
import torch
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckResponse

import ucda
from tests.support.files import write_edited_source
from tests.support.inference_client import (
    SEGMENT_PATH,
    build_grey_request,
    create_segment_stub,
    decode_reply_mask,
    get_health_status,
)
from tests.support.waiting import wait_until
from ucda.common.protocol.generated import inference_pb2 as pb
from ucda.server.serving.grpc_service import InferenceServer, ServerLimits

FAILING_GREY_LEVEL = 13


class BlockingModel:
    """Blocks until `unblocked` is set, and then predicts each image's grey level as its class id."""

    def __init__(self):
        self.unblocked = threading.Event()
        self.batches = []

    def __call__(self, images):
        grey_levels = [image.getpixel((0, 0))[0] for image in images]
        self.batches.append(grey_levels)
        self.unblocked.wait(30)
        if FAILING_GREY_LEVEL in grey_levels:
            raise RuntimeError("/secret/path")
        return torch.stack([torch.from_numpy(np.array(image)[..., 0]) for image in images])


def start_and_connect(server):
    port = server.start("127.0.0.1:0")
    return grpc.insecure_channel(f"127.0.0.1:{port}")


@pytest.fixture
def inference_server(camvid11):
    """A running server, its BlockingModel, and a channel to it."""
    model = BlockingModel()
    limits = ServerLimits(batch_size=3, queue_size=6, max_pixels=10_000, max_megabytes=1)
    server = InferenceServer(model, camvid11, limits)
    with start_and_connect(server) as channel:
        yield server, model, channel
        model.unblocked.set()
    server.stop()


def enqueue_requests(server, model, channel, requests):
    """Return the calls, once the first blocks in the model and the others are queued in order."""
    calls = []
    for request in requests:
        calls.append(create_segment_stub(channel).future(request))
        wait_until(
            lambda: model.batches and len(server._batcher._pending_jobs) == len(calls) - 1, poll_interval=0.01
        )
    return calls


@contextmanager
def stall_uploads(channel, method_path, call_count):
    """Yield calls that have sent their headers and never send a request."""
    released = threading.Event()

    def generate_no_requests():
        released.wait(60)
        yield from ()

    try:
        yield [channel.stream_unary(method_path).future(generate_no_requests()) for _ in range(call_count)]
    finally:
        released.set()


def test_requests_are_batched_by_image_size_and_rejected_when_the_queue_is_full(inference_server):
    server, model, channel = inference_server
    requests = [build_grey_request(level, (32, 48) if level == 2 else (32, 32)) for level in range(6)]
    calls = enqueue_requests(server, model, channel, requests)
    assert create_segment_stub(channel).future(build_grey_request(9)).code() == StatusCode.RESOURCE_EXHAUSTED
    assert get_health_status(channel) == HealthCheckResponse.SERVING
    model.unblocked.set()
    assert [decode_reply_mask(call.result()).max() for call in calls] == list(range(6))
    assert model.batches == [[0], [1, 3, 4], [2], [5]]


def test_shutdown_completes_queued_requests_and_skips_cancelled_requests(inference_server):
    server, model, channel = inference_server
    calls = enqueue_requests(server, model, channel, [build_grey_request(level) for level in range(3)])
    calls[1].cancel()
    wait_until(lambda: server._batcher._pending_jobs[0].result.cancelled(), poll_interval=0.01)
    shutdown_thread = threading.Thread(target=server.stop)
    shutdown_thread.start()
    time.sleep(0.5)
    late_call = create_segment_stub(channel).future(build_grey_request(3))
    model.unblocked.set()
    shutdown_thread.join()
    assert decode_reply_mask(calls[2].result()).max() == 2
    assert model.batches == [[0], [2]]
    assert late_call.code() == StatusCode.UNAVAILABLE


def test_failed_requests_return_their_status_codes_and_the_server_keeps_serving(inference_server):
    _, model, channel = inference_server
    model.unblocked.set()
    segment_stub = create_segment_stub(channel)
    for request, expected_code in [
        (pb.SegmentRequest(), StatusCode.INVALID_ARGUMENT),
        (pb.SegmentRequest(image=build_grey_request(0).image[:50]), StatusCode.INVALID_ARGUMENT),
        (build_grey_request(0, (8, 100)), StatusCode.INVALID_ARGUMENT),
        (build_grey_request(0, (101, 100)), StatusCode.RESOURCE_EXHAUSTED),
        (pb.SegmentRequest(image=bytes(2**21)), StatusCode.RESOURCE_EXHAUSTED),
        (build_grey_request(FAILING_GREY_LEVEL), StatusCode.INTERNAL),
    ] * 3:
        call = segment_stub.future(request)
        assert call.code() == expected_code
        assert "secret" not in call.details()
    assert decode_reply_mask(segment_stub(build_grey_request(5))).max() == 5


@pytest.mark.parametrize(
    "method_path", [SEGMENT_PATH, "/grpc.health.v1.Health/Check"], ids=["segment", "health"]
)
def test_stalled_uploads_do_not_block_other_callers(inference_server, method_path):
    _, model, channel = inference_server
    model.unblocked.set()
    with stall_uploads(channel, method_path, 48) as calls:
        wait_until(lambda: sum(call.done() for call in calls) >= 32, timeout=10)
        assert get_health_status(channel) == HealthCheckResponse.SERVING
        assert decode_reply_mask(create_segment_stub(channel)(build_grey_request(5), timeout=10)).max() == 5


def test_token_is_checked_before_the_upload_is_read(camvid11):
    server = InferenceServer(BlockingModel(), camvid11, ServerLimits(), token="0123456789abcdef")
    with start_and_connect(server) as channel, stall_uploads(channel, SEGMENT_PATH, 1) as (call,):
        assert call.exception(timeout=10).code() == StatusCode.UNAUTHENTICATED
    server.stop()


def test_pixel_limit_applies_after_the_model_rescales(run_cli, sources, tmp_path):
    overrides = {"preprocessing": {"height": 512}}
    source_file = write_edited_source(sources["ucda"], tmp_path / "source.toml", overrides)
    predictor = ucda.load_model(source_file)
    server = InferenceServer(
        predictor.predict_batch, predictor.classes, ServerLimits(), check_size=predictor.check_size
    )
    request = build_grey_request(0, (562_500, 16))
    with start_and_connect(server) as channel:
        segment_stub = create_segment_stub(channel)
        call = segment_stub.future(request, timeout=20)
        assert call.code() == StatusCode.RESOURCE_EXHAUSTED
        assert "18000000×512" in call.details()
        assert decode_reply_mask(segment_stub(build_grey_request(0))).shape == (32, 32)
    server.stop()
    (tmp_path / "wide.png").write_bytes(request.image)
    error = run_cli("predict", source_file, tmp_path / "wide.png", "--out", tmp_path / "output")[0]
    assert "wide.png: the model rescales" in error


def test_serve_requires_valid_tls_files_and_a_token_outside_loopback(
    run_cli, finished_run, tmp_path, monkeypatch
):
    # If a check is missing, the test fails without binding a socket.
    monkeypatch.setattr(InferenceServer, "start", Mock(side_effect=AssertionError("the server started")))
    invalid_file = tmp_path / "token"
    invalid_file.write_text("short")
    token_options = ["--token-file", invalid_file]
    tls_options = ["--certificate", invalid_file, "--key", invalid_file]
    for options in ([], token_options, tls_options):
        error = run_cli("serve", finished_run, "--listen", "0.0.0.0:1", *options)[0]
        assert "needs --certificate, --key and --token-file" in error
    assert "at least 16" in run_cli("serve", finished_run, *token_options)[0]
    assert "not a PEM certificate" in run_cli("serve", finished_run, *tls_options)[0]
