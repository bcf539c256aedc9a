"""The invitation that an owner joins with: the coordinator's address, public key and CA certificate."""

import re
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Annotated
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from pydantic import AfterValidator, field_validator

from ucda.common.config import Config
from ucda.common.errors import UserError
from ucda.common.protocol import keys

_HOST_NAME = re.compile(r"[a-z0-9_]([a-z0-9_.-]{0,251}[a-z0-9])?")


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Parse `host`, `host:port` or `https://host:port/`. The default port is 443."""
        try:
            url = urlsplit("//" + text.strip().removeprefix("https://").removesuffix("/"))
            host = url.hostname or ""
            if not _HOST_NAME.fullmatch(host):
                ip_address(host)
            if url.port == 0 or url.path or url.query or url.fragment or "@" in url.netloc:
                raise ValueError
        except ValueError:
            raise UserError(f"'{text}' is not an address such as fl.example.org:443.") from None
        return cls(host, url.port or 443)

    @property
    def is_loopback(self) -> bool:
        try:
            return ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


AddressText = Annotated[str, AfterValidator(lambda text: str(Address.parse(text)))]


class Invitation(Config):
    """An invitation has no secret, but anyone who modifies it in transit can impersonate the coordinator."""

    address: AddressText
    coordinator_key: str
    """The public key that verifies the signature of every request."""
    authority: str
    """The CA certificate, in PEM, that signs the coordinator's TLS certificates."""

    @field_validator("coordinator_key")
    @classmethod
    def _normalise_key(cls, text: str) -> str:
        return keys.format_public_key(keys.parse_public_key(text))

    @field_validator("authority")
    @classmethod
    def _keep_first_certificate(cls, text: str) -> str:
        """Drop any further certificates, because the fingerprint covers only the first."""
        try:
            return x509.load_pem_x509_certificate(text.encode()).public_bytes(Encoding.PEM).decode()
        except ValueError:
            raise ValueError("not a complete certificate. Ask the coordinator for the file again.") from None

    @property
    def certificate(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.authority.encode())

    @property
    def fingerprint(self) -> str:
        """The digest of the address and both public keys. A renewal keeps the CA's key, and so the digest."""
        authority_key = self.certificate.public_key()
        authority_pem = authority_key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
        return keys.format_digest(f"{self.address}\n{self.coordinator_key}\n".encode() + authority_pem)
