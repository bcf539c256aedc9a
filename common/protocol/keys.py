"""The keys that identify a party: ECDSA P-384 in OpenSSH's format, which Flower also reads."""

import hashlib
from base64 import b64decode, b64encode
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from ucda.common.atomic_io import write_secret
from ucda.common.errors import UserError, prefix_errors

PrivateKey = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey

_SIGNATURE_ALGORITHM = ec.ECDSA(hashes.SHA256())


def generate_key() -> PrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def write_key(path: Path, key: PrivateKey) -> None:
    write_secret(path, key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))


def read_key(path: Path) -> PrivateKey:
    try:
        key = serialization.load_ssh_private_key(path.read_bytes(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, PrivateKey):
        raise UserError(f"{path}: damaged, or not a key that ucda generated. Restore it from a backup.")
    return key


def format_public_key(key: PublicKey) -> str:
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def parse_public_key(text: str) -> PublicKey:
    if "PRIVATE KEY" in text:
        raise UserError("a private key, which must never leave its owner. Give the owner.pub of a new node.")
    try:
        key = serialization.load_ssh_public_key(text.strip().encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, PublicKey) or len(text.strip().splitlines()) > 1:
        raise UserError("not a public key as `ucda node init` writes it: one line that starts with 'ecdsa-'.")
    return key


def read_public_key(path: Path) -> PublicKey:
    with prefix_errors(path):
        return parse_public_key(path.read_text(encoding="utf-8-sig", errors="replace"))


def format_digest(data: bytes) -> str:
    """Return the SHA-256 of `data` in OpenSSH's fingerprint format."""
    return "SHA256:" + b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


def compute_fingerprint(key: PublicKey) -> str:
    """Return the key's fingerprint, as `ssh-keygen -l` prints it."""
    return format_digest(b64decode(format_public_key(key).split()[1]))


def sign_bytes(key: PrivateKey, data: bytes) -> bytes:
    return key.sign(data, _SIGNATURE_ALGORITHM)


def is_signature_valid(key: PublicKey, data: bytes, signature: bytes) -> bool:
    try:
        key.verify(signature, data, _SIGNATURE_ALGORITHM)
    except InvalidSignature:
        return False
    return True
