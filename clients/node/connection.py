"""Connects to a federation's public port as a node, and diagnoses failures. Uses Flower's private API."""

import re
import ssl
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from urllib.request import getproxies, proxy_bypass

import httpx
from flwr.proto.fleet_pb2 import ActivateNodeRequest
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supercore.interceptors import RuntimeVersionHttpInterceptor
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
from socksio import SOCKSError

from ucda.common.errors import UserError, get_first_line
from ucda.common.protocol import keys, messages
from ucda.common.protocol.bounded_download import MAX_OBJECT_BYTES
from ucda.common.protocol.invitation import Address
from ucda.common.protocol.messages import PROTOCOL_HEADER

_PROXY_SCHEMES = ("http", "https", "socks5", "socks5h")
_VALIDITY_PERIOD_ERROR_CODES = (9, 10)  # OpenSSL's "not yet valid" and "has expired"


class ConnectionCheckError(UserError):
    """A failed connection. `topic` is its category in `ucda check`, such as "proxy" or "clock"."""

    def __init__(self, topic: str, message: str) -> None:
        super().__init__(message)
        self.topic = topic


@dataclass(frozen=True)
class Route:
    """The address, credentials and proxy with which a node connects to the coordinator."""

    address: str
    root_certificates: str
    """The trusted certificates in PEM format. The system's certificates are not trusted."""
    key: keys.PrivateKey
    configured_proxy: str | None = None

    @property
    def proxy(self) -> httpx.URL | None:
        """The proxy to use: `configured_proxy` if it is set, otherwise the environment's HTTPS proxy."""
        host = Address.parse(self.address).host
        environment_proxy = None if proxy_bypass(host) else getproxies().get("https")
        url = self.configured_proxy or environment_proxy
        if not url:
            return None
        proxy = httpx.URL(url if "://" in url else f"http://{url}")
        if proxy.scheme not in _PROXY_SCHEMES:
            message = f"HTTPS_PROXY has the scheme '{proxy.scheme}'. Use {', '.join(_PROXY_SCHEMES)}."
            raise ConnectionCheckError("proxy", message)
        return proxy

    def create_http_client(self) -> httpx.Client:
        """Return a client that limits the size of every response.

        It follows no redirects, because one could point into the owner's network.
        """
        context = ssl.create_default_context(cadata=self.root_certificates)
        # Many proxies' CA certificates lack extensions that strict checking requires, such as keyUsage.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return httpx.Client(
            verify=context,
            proxy=self.proxy,
            trust_env=False,
            timeout=httpx.Timeout(30, connect=10),
            headers={"accept-encoding": "identity"},
            event_hooks={"response": [_limit_response_size]},
        )


class _BoundedStream(httpx.SyncByteStream):
    """A response stream that raises DecodingError once it exceeds MAX_OBJECT_BYTES."""

    def __init__(self, stream: httpx.SyncByteStream) -> None:
        self._stream = stream

    def __iter__(self) -> Iterator[bytes]:
        byte_count = 0
        for chunk in self._stream:
            byte_count += len(chunk)
            if byte_count > MAX_OBJECT_BYTES:
                raise httpx.DecodingError(f"the response exceeds its size bound of {MAX_OBJECT_BYTES} bytes")
            yield chunk

    def close(self) -> None:
        self._stream.close()


def _limit_response_size(response: httpx.Response) -> None:
    if response.headers.get("content-encoding", "identity") != "identity":
        raise httpx.DecodingError("the response is compressed, expected content-encoding 'identity'")
    assert isinstance(response.stream, httpx.SyncByteStream)
    response.stream = _BoundedStream(response.stream)


class FleetClient(FleetHttpClient):
    """Flower's Fleet API client, connected through `route` and with retries disabled."""

    def __init__(self, route: Route) -> None:
        auth_interceptor = NodeAuthHttpInterceptor(route.key, route.key.public_key())
        self._base_url = f"https://{route.address}"
        self._retry_invoker = None
        self._interceptors = (RuntimeVersionHttpInterceptor("SuperNode"), auth_interceptor)
        self._client = route.create_http_client()


def probe_coordinator(route: Route) -> httpx.Headers:
    """Return the response headers, or raise ConnectionCheckError if a node could not connect.

    The probe changes no state on the coordinator.
    """
    # Flower checks the clock, then the key, and only then rejects the invalid heartbeat interval.
    request = ActivateNodeRequest(
        public_key=public_key_to_bytes(route.key.public_key()), heartbeat_interval=0
    )
    try:
        with FleetClient(route) as client:
            client.ActivateNode(request)
    except httpx.HTTPStatusError as error:
        _check_probe_response(route, error.response)
        return error.response.headers
    except (httpx.HTTPError, SOCKSError) as error:
        raise _make_transport_error(route, error) from None
    except ValueError:
        pass
    raise _make_unknown_server_error(route)


def compute_clock_offset(headers: httpx.Headers) -> float:
    """Return the seconds by which the local clock is ahead of the Date header, or 0 if that is invalid."""
    try:
        return (datetime.now(UTC) - parsedate_to_datetime(headers["date"])).total_seconds() - 0.5
    except (KeyError, ValueError, TypeError):
        return 0.0


def _make_unknown_server_error(route: Route) -> ConnectionCheckError:
    message = f"The server at {route.address} is not a ucda federation."
    return ConnectionCheckError(
        "reachability", f"{message} A proxy may be blocking it: add the address to the proxy's allowlist."
    )


def _check_probe_response(route: Route, response: httpx.Response) -> None:
    """Raise ConnectionCheckError unless `response` is the expected rejection of the heartbeat interval."""
    if PROTOCOL_HEADER not in response.headers:
        raise _make_unknown_server_error(route)
    if (version := response.headers[PROTOCOL_HEADER]) != str(messages.VERSION):
        if not re.fullmatch("[0-9]{1,9}", version):
            raise _make_unknown_server_error(route)
        mismatch = messages.describe_version_mismatch(int(version), messages.VERSION)
        raise ConnectionCheckError("versions", f"Cannot connect: {mismatch}.")
    if response.status_code == httpx.codes.UNAUTHORIZED:
        clock_offset = compute_clock_offset(response.headers)
        direction = "ahead of" if clock_offset > 0 else "behind"
        message = (
            f"This machine's clock is {abs(clock_offset):.0f} s {direction} the coordinator's, "
            "so its requests are rejected."
        )
        raise ConnectionCheckError(
            "clock", f"{message} Synchronise both with NTP (timedatectl set-ntp true)."
        )
    flower_error = FlowerError.from_json(response.text)
    if flower_error and flower_error.code == ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED:
        fingerprint = keys.compute_fingerprint(route.key.public_key())
        raise ConnectionCheckError(
            "key",
            f"The coordinator refuses this node's key ({fingerprint}): it was not added, or was removed. "
            "Send owner.pub to the coordinator for `ucda federation add`.",
        )
    if not flower_error or flower_error.code != ApiErrorCode.FLEET_INVALID_HEARTBEAT_INTERVAL:
        message = f"The coordinator's SuperLink is down or failing (HTTP {response.status_code})."
        raise ConnectionCheckError("reachability", f"{message} If this persists, notify the coordinator.")


def _make_transport_error(route: Route, error: Exception) -> ConnectionCheckError:
    """Classify `error` as a certificate, proxy or reachability failure, and add the fix to its message."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        fix = (
            f"This machine's clock reads {datetime.now(UTC):%Y-%m-%d %H:%M} UTC. If that is correct, the "
            "coordinator must run `ucda federation renew` and send its invitation again."
            if cause.verify_code in _VALIDITY_PERIOD_ERROR_CODES
            else "If a proxy inspects TLS, pass its certificate to `ucda node init --extra-ca`. "
            "Otherwise ask the coordinator for the current invitation."
        )
        message = f"The certificate at {route.address} was rejected: {cause.verify_message.rstrip('.')}."
        return ConnectionCheckError("certificate", f"{message} {fix}")
    detail = get_first_line(error)[:120]
    if proxy := route.proxy:  # `netloc` omits the password
        return ConnectionCheckError(
            "proxy",
            f"Cannot connect to {route.address} through the proxy {proxy.netloc.decode()} ({detail}). Check "
            "the proxy's address and password, that it allows CONNECT to that port, and that the federation "
            "is running.",
        )
    return ConnectionCheckError(
        "reachability",
        f"No response from {route.address} ({detail}). Check that the federation is running and that "
        "firewalls allow the connection. Behind a proxy, set HTTPS_PROXY or use `ucda node init --proxy`.",
    )
