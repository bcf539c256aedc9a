"""Comparing the digests of a source's model: `WEIGHTS-CONFIGURATION`, two hexadecimal parts."""


def is_same_model(stored_digest: str | None, digest: str) -> bool:
    """Return whether the digests match. ucda 0.1.0 stored only the first part, which also matches."""
    return stored_digest in (digest, digest.partition("-")[0])
