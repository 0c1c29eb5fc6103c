"""The keys of a private round. Devices pin the auditor's, and the auditor those of the devices."""

import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_pem_private_key,
    load_pem_public_key,
    load_ssh_private_key,
    load_ssh_public_key,
)

from strategies.private import ledger

SEED_SIZE = 32
SECRET_KEY, PUBLIC_KEY = "sealing.key", "auditor.pub"
SIGNING_KEY, SIGNING_HALF = "signing.key", "signing.pub"
ROSTER = "devices"
"""The auditor's folder with the public keys of the devices that its owner has approved."""


class Keyring(Protocol):
    """Where a party of a private round gets its keys and its secret draws."""

    @property
    def run(self) -> str:
        """The run's id, to which seals are bound. A simulation has none."""

    @property
    def ledger(self) -> Path | None:
        """This party's record of what was opened. A simulation has none."""

    def secret_key(self) -> X25519PrivateKey:
        """The auditor's key, which opens the seals."""

    def public_key(self) -> X25519PublicKey:
        """Its public half, to which devices seal."""

    def signing_key(self, device: int) -> Ed25519PrivateKey:
        """The key with which this device signs its seals."""

    def roster(self, devices: Sequence[int]) -> set[bytes]:
        """The public keys whose seals the auditor takes, in a round with these devices."""

    def draw(self, *purpose: int | str) -> bytes:
        """A seed. Only in a simulation does it follow from its purpose."""


@dataclass
class KeyFolder:
    """A real party's `Keyring`: the files in `folder`, and the operating system's draws."""

    folder: Path = Path()
    run: str = ""

    @property
    def ledger(self) -> Path:
        return self.folder / ledger.FILE

    def secret_key(self) -> X25519PrivateKey:
        return read_secret_key(self.folder / SECRET_KEY)

    def public_key(self) -> X25519PublicKey:
        return read_public_key(self.folder / PUBLIC_KEY)

    def signing_key(self, device: int) -> Ed25519PrivateKey:
        return read_signing_key(self.folder)

    def roster(self, devices: Sequence[int]) -> set[bytes]:
        return set(map(_read_device_key, (self.folder / ROSTER).rglob("*.pub")))

    def draw(self, *purpose: int | str) -> bytes:
        return secrets.token_bytes(SEED_SIZE)


def make_auditor_key(folder: str | Path) -> Path:
    """Make the auditor's key for a private federation in `folder`, unless it is there already.

    Returns:
        The file with the public half, which the auditor gives to each device's owner.

    Example:
        ```python
        public = make_auditor_key("keys")  # keys/auditor.pub
        ```
    """
    secret, public = Path(folder, SECRET_KEY), Path(folder, PUBLIC_KEY)
    if not secret.exists():
        write_secret(secret, X25519PrivateKey.generate(), PrivateFormat.PKCS8)
    half = read_secret_key(secret).public_key()
    public.write_bytes(half.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo))
    return public


def make_device_key(folder: str | Path) -> Path:
    """Make a device's key for signing its seals in `folder`, unless it is there already.

    Returns:
        The file with the public half. The auditor's owner approves the device by putting it, under
        any name that ends in `.pub`, into the folder `devices` beside the auditor's own key.

    Example:
        ```python
        public = make_device_key("keys")  # keys/signing.pub
        ```
    """
    secret, public = Path(folder, SIGNING_KEY), Path(folder, SIGNING_HALF)
    if not secret.exists():
        write_secret(secret, Ed25519PrivateKey.generate(), PrivateFormat.OpenSSH)
    half = read_signing_key(secret.parent).public_key()
    public.write_bytes(half.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n")
    return public


def write_secret(path: Path, key: PrivateKeyTypes, form: PrivateFormat) -> None:
    """Write a new file that only its owner can read."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(key.private_bytes(Encoding.PEM, form, NoEncryption()))


def read_signing_key(folder: Path) -> Ed25519PrivateKey:
    """The Ed25519 key in a party's folder."""
    key = load_ssh_private_key((path := folder / SIGNING_KEY).read_bytes(), None)
    if not isinstance(key, Ed25519PrivateKey):
        raise ValueError(f"{path} holds no Ed25519 key")
    return key


def _read_device_key(path: Path) -> bytes:
    try:
        key = load_ssh_public_key(path.read_text(encoding="utf-8-sig").strip().encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise ValueError(f"{path} is no device's {SIGNING_HALF}")
    return key.public_bytes_raw()


def read_secret_key(path: Path) -> X25519PrivateKey:
    """The X25519 key in a PEM file."""
    if not isinstance(key := load_pem_private_key(path.read_bytes(), None), X25519PrivateKey):
        raise ValueError(f"{path} holds no X25519 key")
    return key


def read_public_key(path: Path) -> X25519PublicKey:
    """The X25519 public key in a PEM file."""
    text = path.read_text(encoding="utf-8-sig")
    if not isinstance(key := load_pem_public_key(text.encode()), X25519PublicKey):
        raise ValueError(f"{path} holds no X25519 public key")
    return key
