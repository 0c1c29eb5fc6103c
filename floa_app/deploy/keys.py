"""A node's keys, in the forms that Flower reads."""

from functools import lru_cache
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    PrivateFormat,
    PublicFormat,
    SSHPublicKeyTypes,
    load_ssh_private_key,
    load_ssh_public_key,
)

from strategies.private.keys import write_secret

PrivateKey = ec.EllipticCurvePrivateKey | ed25519.Ed25519PrivateKey


def public_text(key: PrivateKey) -> str:
    return spelt(key.public_key())


def spelt(public: SSHPublicKeyTypes) -> str:
    return public.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def new_node_key(path: Path) -> str:
    """The key with which a SuperNode authenticates. Returns the public half."""
    key = ec.generate_private_key(ec.SECP384R1())
    write_secret(path, key, PrivateFormat.OpenSSH)
    return public_text(key)


def new_signing_key(path: Path) -> str:
    """The key that signs an auditor's verdicts, or a device's seals. Returns the public half."""
    key = ed25519.Ed25519PrivateKey.generate()
    write_secret(path, key, PrivateFormat.OpenSSH)
    return public_text(key)


def read_key(path: Path) -> PrivateKey:
    key = load_ssh_private_key(path.read_bytes(), None)
    if not isinstance(key, PrivateKey):
        raise ValueError(f"{path} holds neither an ECDSA nor an Ed25519 key")
    return key


@lru_cache(maxsize=1 << 16)  # the server looks each member up in each round
def as_flower_stores_it(public: str) -> bytes:
    return load_ssh_public_key(public.encode()).public_bytes(
        Encoding.PEM, PublicFormat.SubjectPublicKeyInfo
    )
