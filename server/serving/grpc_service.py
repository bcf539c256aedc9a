"""The gRPC inference service, with a bounded request queue in front of one batching thread."""

import asyncio
import hmac
import io
import threading
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection
from PIL import Image
from torch import Tensor

from ucda.common.data.classes import ClassSet
from ucda.common.data.images import MIN_SIDE, decode_upload
from ucda.common.errors import TooLargeError, UserError, get_first_line
from ucda.common.progress import logger
from ucda.common.protocol.generated import inference_pb2 as pb
from ucda.server.serving.batcher import Batcher, Segment

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Segmentation"].full_name
SHUTDOWN_GRACE_SECONDS = 25
_UPLOAD_TIMEOUT_SECONDS = 60
_UPLOADS_PER_QUEUE_SLOT = 2
_MAX_HEALTH_UPLOADS = 16


@dataclass(frozen=True)
class ServerLimits:
    batch_size: int = 8
    queue_size: int = 32
    """Maximum number of uploaded requests that are being decoded, queued or processed."""
    max_pixels: int = 9_000_000
    max_megabytes: int = 16


class _UploadPool:
    """Limits the uploads in progress. A stalled upload holds no thread, and the oldest is evicted first."""

    def __init__(self, max_count: int) -> None:
        self._max_count = max_count
        self._timeouts: list[asyncio.Timeout] = []

    async def read_request(self, context: Any) -> Any:
        """Return the call's request. Abort the call if it has none, times out or is evicted."""
        try:
            async with asyncio.timeout(_UPLOAD_TIMEOUT_SECONDS) as timeout:
                self._timeouts.append(timeout)
                if len(self._timeouts) > self._max_count:
                    oldest_timeout = self._timeouts.pop(0)
                    if not oldest_timeout.expired():
                        oldest_timeout.reschedule(0)
                try:
                    request = await context.read()
                finally:
                    self._timeouts = [other for other in self._timeouts if other is not timeout]
        except TimeoutError:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "The upload timed out. Try again.")
        if request is grpc.aio.EOF:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The call contains no request.")
        return request


class InferenceServer:
    """A gRPC segmentation server whose event loop runs in a dedicated thread."""

    def __init__(
        self,
        segment: Segment,
        classes: ClassSet,
        limits: ServerLimits,
        token: str | None = None,
        check_size: Callable[[Image.Image, int], None] = lambda *_: None,
    ) -> None:
        """`check_size(image, max_pixels)` raises TooLargeError if the model enlarges it past the limit."""
        self._classes = classes
        self._limits = limits
        self._token = token
        self._check_size = check_size
        self._batcher = Batcher(segment, limits.batch_size)
        self._request_count = 0
        self._uploads = _UploadPool(_UPLOADS_PER_QUEUE_SLOT * limits.queue_size)
        self._health_uploads = _UploadPool(_MAX_HEALTH_UPLOADS)  # separate, as these need no token
        self._loop = asyncio.new_event_loop()
        self._loop_thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def start(self, address: str, key_and_certificate: tuple[bytes, bytes] | None = None) -> int:
        """Listen on `address`, with TLS if `key_and_certificate` is given, and return the bound port."""
        self._loop_thread.start()
        try:
            return self._run_in_loop(self._start_server(address, key_and_certificate))
        except UserError:
            self._stop_loop()
            raise

    def stop(self) -> bool:
        """Reject new requests and complete the accepted ones. Return False if a batch is still running."""
        if self._loop_thread.is_alive():
            self._run_in_loop(self._health.enter_graceful_shutdown())
            self._run_in_loop(self._server.stop(SHUTDOWN_GRACE_SECONDS))
            self._stop_loop()
        return self._batcher.close(timeout=1)

    def _stop_loop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._loop_thread.join()

    def _run_in_loop[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _start_server(self, address: str, key_and_certificate: tuple[bytes, bytes] | None) -> int:
        # With so_reuseport enabled, a second server would silently share the port.
        options = [
            ("grpc.max_receive_message_length", self._limits.max_megabytes * 2**20 + 16),
            ("grpc.so_reuseport", 0),
        ]
        server = grpc.aio.server(options=options)
        self._server = server
        self._health = health.aio.HealthServicer()
        await self._health.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        health_serialisers = (
            health_pb2.HealthCheckRequest.FromString,
            health_pb2.HealthCheckResponse.SerializeToString,
        )
        # A streaming handler starts before its request has arrived, and also serves unary calls.
        make_handler = grpc.stream_unary_rpc_method_handler
        services = {
            SERVICE_NAME: {
                "Describe": make_handler(
                    self._handle_describe, pb.DescribeRequest.FromString, pb.Description.SerializeToString
                ),
                "Segment": make_handler(
                    self._handle_segment, pb.SegmentRequest.FromString, pb.SegmentReply.SerializeToString
                ),
            },
            health.SERVICE_NAME: {
                "Check": make_handler(self._check_health, *health_serialisers),
                "Watch": grpc.unary_stream_rpc_method_handler(self._health.Watch, *health_serialisers),
            },
        }
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(name, handlers) for name, handlers in services.items()]
        )
        reflection.enable_server_reflection([*services, reflection.SERVICE_NAME], server)
        try:
            if key_and_certificate:
                port = server.add_secure_port(address, grpc.ssl_server_credentials([key_and_certificate]))
            else:
                port = server.add_insecure_port(address)
        except RuntimeError:
            raise UserError(
                f"Cannot listen on {address}: the address is in use, or is not an address of this machine."
            ) from None
        await server.start()
        return int(port)

    async def _read_authorised_request(self, context: Any) -> Any:
        header = dict(context.invocation_metadata()).get("authorization", "")
        if self._token and not hmac.compare_digest(header.encode(), f"Bearer {self._token}".encode()):
            await context.abort(
                grpc.StatusCode.UNAUTHENTICATED, "Send the header 'authorization: Bearer TOKEN'."
            )
        return await self._uploads.read_request(context)

    async def _check_health(self, _requests: object, context: Any) -> Any:
        return await self._health.Check(await self._health_uploads.read_request(context), context)

    async def _handle_describe(self, _requests: object, context: Any) -> pb.Description:
        await self._read_authorised_request(context)
        names_and_colours = zip(self._classes.classes, self._classes.build_hex_palette(), strict=True)
        classes = [pb.Class(name=name, colour=colour) for name, colour in names_and_colours]
        return pb.Description(
            classes=classes, max_pixels=self._limits.max_pixels, max_bytes=self._limits.max_megabytes * 2**20
        )

    async def _handle_segment(self, _requests: object, context: Any) -> Any:
        request = await self._read_authorised_request(context)
        if self._request_count >= self._limits.queue_size:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "The queue is full. Try again shortly.")
        self._request_count += 1
        try:
            image = await asyncio.to_thread(self._decode_image, request.image)
            # If the client cancels the call, gRPC cancels this coroutine, and with it the queued job.
            class_ids = await asyncio.wrap_future(self._batcher.submit(image))
            mask = await asyncio.to_thread(_encode_mask, class_ids)
            return pb.SegmentReply(mask=mask, width=image.width, height=image.height)
        except TooLargeError as error:
            status_code = grpc.StatusCode.RESOURCE_EXHAUSTED
            message = str(error)
        except UserError as error:
            status_code = grpc.StatusCode.INVALID_ARGUMENT
            message = str(error)
        except Exception as error:  # the error's text is logged, and never sent to the client
            logger.warning(f"The model failed: {get_first_line(error)}")
            status_code = grpc.StatusCode.INTERNAL
            message = "The model failed."
        finally:
            self._request_count -= 1
        return await context.abort(status_code, message)

    def _decode_image(self, data: bytes) -> Image.Image:
        image = decode_upload(data, self._limits.max_pixels)
        if min(image.size) < MIN_SIDE:
            raise UserError(f"The image is under {MIN_SIDE} pixels on a side.")
        self._check_size(image, self._limits.max_pixels)
        return image


def _encode_mask(class_ids: Tensor) -> bytes:
    """Encode class ids (H, W) as a PNG file."""
    buffer = io.BytesIO()
    Image.fromarray(class_ids.numpy()).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
