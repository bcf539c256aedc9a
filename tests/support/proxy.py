"""An HTTP and SOCKS5 proxy that inspects TLS and can be disconnected. It forwards to one loopback port."""

import asyncio
import socket
import ssl
import threading
from contextlib import contextmanager, suppress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from ucda.common.protocol import keys
from ucda.server.federation.certificates import Certificates


@contextmanager
def reserve_closed_port():
    """Yield a loopback port that refuses connections: it is bound, and nothing listens on it."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]


def _remove_key_usage(certificates):
    """Reissue the CA certificate without the keyUsage extension, which many real proxies' CAs lack."""
    original = x509.load_pem_x509_certificate(certificates.authority_certificate_file.read_bytes())
    builder = x509.CertificateBuilder(
        original.issuer,
        original.subject,
        original.public_key(),
        original.serial_number,
        original.not_valid_before_utc.replace(tzinfo=None),
        original.not_valid_after_utc.replace(tzinfo=None),
        [extension for extension in original.extensions if not isinstance(extension.value, x509.KeyUsage)],
    )
    certificate = builder.sign(keys.read_key(certificates.authority_key_file), hashes.SHA384())
    certificates.authority_certificate_file.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))


class Proxy:
    def __init__(self, directory, upstream_port, upstream_ca_file):
        certificates = Certificates(directory)
        certificates.create("localhost")
        _remove_key_usage(certificates)
        self.ca_file = certificates.authority_certificate_file
        self._server_tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._server_tls_context.load_cert_chain(
            certificates.server_certificate_file, certificates.server_key_file
        )
        self._upstream_tls_context = ssl.create_default_context(cafile=upstream_ca_file)
        self._upstream_port = upstream_port
        self.is_disconnected = False
        self.uploaded_bytes = 0
        self.on_upload = lambda data: None
        self._loop = asyncio.new_event_loop()
        server = self._loop.run_until_complete(asyncio.start_server(self._handle_connection, "127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        self.socks_url = self.url.replace("http", "socks5")
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    async def _handle_connection(self, reader, writer):
        with suppress(OSError, EOFError):
            if (first_byte := await reader.readexactly(1)) == b"\x05":
                target = await self._read_socks_target(reader, writer)
                is_allowed = target == (b"localhost", self._upstream_port)
                success_response = b"\x05\x00\x00\x01" + bytes(6)
                failure_response = b"\x05\x01\x00\x01" + bytes(6)
            else:
                request = first_byte + await reader.readuntil(b"\r\n\r\n")
                is_allowed = request.startswith(b"CONNECT localhost:%d " % self._upstream_port)
                success_response = b"HTTP/1.1 200 OK\r\n\r\n"
                failure_response = b"HTTP/1.1 503 Service Unavailable\r\ncontent-length: 0\r\n\r\n"
            if self.is_disconnected or not is_allowed:
                writer.write(failure_response)
            else:
                upstream_reader, upstream_writer = await asyncio.open_connection(
                    "127.0.0.1",
                    self._upstream_port,
                    ssl=self._upstream_tls_context,
                    server_hostname="localhost",
                )
                writer.write(success_response)
                await writer.start_tls(self._server_tls_context)
                await asyncio.gather(
                    self._forward_stream(reader, upstream_writer, is_upload=True),
                    self._forward_stream(upstream_reader, writer, is_upload=False),
                )
        writer.close()

    async def _read_socks_target(self, reader, writer):
        await reader.readexactly((await reader.readexactly(1))[0])  # the authentication methods
        writer.write(b"\x05\x00")
        host = await reader.readexactly((await reader.readexactly(5))[-1])
        return host, int.from_bytes(await reader.readexactly(2))

    async def _forward_stream(self, reader, writer, is_upload):
        with suppress(OSError):
            while data := await reader.read(2**16):
                if is_upload:
                    self.uploaded_bytes += len(data)
                    self.on_upload(data)
                if self.is_disconnected:
                    break
                writer.write(data)
                await writer.drain()
        writer.transport.abort()
