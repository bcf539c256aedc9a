"""A federation's private certificate authority, and the TLS certificate that it issues."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from ucda.common.atomic_io import write_bytes, write_secret
from ucda.common.errors import UserError
from ucda.common.protocol import keys

# A certificate is renewed when its remaining validity falls below its margin.
AUTHORITY_VALIDITY = timedelta(days=3650)
AUTHORITY_MARGIN = timedelta(days=365)
SERVER_VALIDITY = timedelta(days=90)
SERVER_MARGIN = timedelta(days=30)

_AUTHORITY_NAME = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "ucda federation authority")])
_SERVER_NAME = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "ucda coordinator")])


class Certificates:
    """The certificate and private key files of the authority and of the server."""

    def __init__(self, directory: Path) -> None:
        self.authority_certificate_file = directory / "ca.crt"
        self.authority_key_file = directory / "ca.key"
        self.server_certificate_file = directory / "server.crt"
        self.server_key_file = directory / "server.key"

    def create(self, host: str) -> None:
        """Generate the authority's key, and issue both certificates."""
        keys.write_key(self.authority_key_file, keys.generate_key())
        self.issue_authority()
        self.issue_server(host)

    def issue_authority(self, validity: timedelta = AUTHORITY_VALIDITY) -> None:
        """Issue the authority's certificate with the same key and name, so older invitations stay valid."""
        key = keys.read_key(self.authority_key_file)
        builder = _create_certificate_builder(_AUTHORITY_NAME, key.public_key(), validity, is_authority=True)
        write_bytes(
            self.authority_certificate_file, builder.sign(key, hashes.SHA384()).public_bytes(Encoding.PEM)
        )

    def issue_server(self, host: str, validity: timedelta = SERVER_VALIDITY) -> None:
        """Generate a server key, and issue its certificate for `host` and the loopback addresses."""
        authority_key = keys.read_key(self.authority_key_file)
        key = keys.generate_key()
        # The coordinator's local processes connect to the SuperLink on loopback.
        alternative_names = [
            _make_alternative_name(name) for name in dict.fromkeys([host, "localhost", "127.0.0.1"])
        ]
        certificate = (
            _create_certificate_builder(_SERVER_NAME, key.public_key(), validity, is_authority=False)
            .add_extension(x509.SubjectAlternativeName(alternative_names), False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()), False
            )
            .sign(authority_key, hashes.SHA384())
        )
        # A missing certificate is reissued, so a crash here cannot leave a mismatched pair.
        self.server_certificate_file.unlink(missing_ok=True)
        write_secret(
            self.server_key_file, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        )
        write_bytes(self.server_certificate_file, certificate.public_bytes(Encoding.PEM))


def get_remaining_validity(path: Path) -> timedelta:
    """Return the time until the certificate at `path` expires, or zero if the file is missing."""
    if not path.exists():
        return timedelta()
    try:
        return x509.load_pem_x509_certificate(path.read_bytes()).not_valid_after_utc - datetime.now(UTC)
    except ValueError:
        raise UserError(f"{path}: not a certificate. Delete it, and run `ucda federation renew`.") from None


def _create_certificate_builder(
    name: x509.Name, key: keys.PublicKey, validity: timedelta, is_authority: bool
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    key_usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(_AUTHORITY_NAME)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        # Backdated, so that a node with a slow clock passes TLS and can be told of its clock skew.
        .not_valid_before(now - timedelta(days=2))
        .not_valid_after(now + validity)
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), True)
        .add_extension(key_usage, True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), False)
    )


def _make_alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)
