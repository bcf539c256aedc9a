"""Hosting a model over gRPC."""

import ssl
from dataclasses import replace
from pathlib import Path

from PIL import Image

from ucda.api.arguments import DeviceName, StrPath, isolate_call, parse_integer, require_all_or_none
from ucda.api.predictor import Predictor, load_model
from ucda.common.data.images import MAX_PIXELS
from ucda.common.errors import UserError
from ucda.common.models.onnx_model import OnnxModel
from ucda.common.protocol.invitation import Address
from ucda.server.serving.grpc_service import InferenceServer, ServerLimits

_MIN_TOKEN_LENGTH = 16


@isolate_call
def start_server(
    model: StrPath | Predictor,
    *,
    listen: str = "127.0.0.1:50051",
    certificate: StrPath | None = None,
    key: StrPath | None = None,
    token_file: StrPath | None = None,
    batch_size: int = ServerLimits.batch_size,
    queue_size: int = ServerLimits.queue_size,
    max_pixels: int = ServerLimits.max_pixels,
    max_megabytes: int = ServerLimits.max_megabytes,
    device: DeviceName = "auto",
) -> InferenceServer:
    """Host a model over gRPC in background threads, until the result's `stop()` is called.

    Args:
        model: Anything that `load_model` takes.
        listen: HOST:PORT. Any address but loopback needs `certificate`, `key` and `token_file`.
        certificate: The TLS certificate, in PEM.
        key: Its private key.
        token_file: A file with the token that callers must send.
        batch_size: The maximum number of images in one forward pass.
        queue_size: The maximum number of concurrent requests.
        max_pixels: The maximum size of an image.
        max_megabytes: The maximum size of a request.
        device: "auto", "cpu", "cpu-float32", "cuda" or "cuda:N".
    """
    require_all_or_none(certificate=certificate, key=key)
    address = Address.parse(listen)
    if not (address.is_loopback or (certificate and token_file)):
        raise UserError(f"{address} is not loopback, so it needs --certificate, --key and --token-file.")
    limits = ServerLimits(
        parse_integer("batch_size", batch_size, 1, 256),
        parse_integer("queue_size", queue_size, 1, 4096),
        parse_integer("max_pixels", max_pixels, 256, MAX_PIXELS),
        parse_integer("max_megabytes", max_megabytes, 1, 1024),
    )
    token = _read_token(Path(token_file)) if token_file else None
    credentials = _read_tls_credentials(Path(certificate), Path(key)) if certificate and key else None
    predictor = load_model(model, device=device)
    # A model that cannot run must fail here, before the health service reports it as serving.
    fixed_size = predictor.model.fixed_size if isinstance(predictor.model, OnnxModel) else None
    replace(predictor, ignore_masks=None).predict_class_ids(Image.new("RGB", (fixed_size or (64, 64))[::-1]))
    server = InferenceServer(predictor.predict_batch, predictor.classes, limits, token, predictor.check_size)
    server.start(str(address), credentials)
    return server


def _read_token(path: Path) -> str:
    token = path.read_text("utf-8-sig", "replace").strip()
    if not (len(token) >= _MIN_TOKEN_LENGTH and token.isascii() and token.isprintable()):
        raise UserError(
            f"{path}: a token is one line of at least {_MIN_TOKEN_LENGTH} ASCII characters. "
            "`openssl rand -hex 32` makes one."
        )
    return token


def _read_tls_credentials(certificate: Path, key: Path) -> tuple[bytes, bytes]:
    """Return the contents of the key and of the certificate."""
    credentials = (key.read_bytes(), certificate.read_bytes())
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError:
        raise UserError(f"{certificate} and {key}: not a PEM certificate and its unencrypted key.") from None
    return credentials
