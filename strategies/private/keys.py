"""The auditor's key for sealed seeds, and its public half, which each device's owner pins."""

import os
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_pem_private_key,
    load_pem_public_key,
)

from strategies.private import ledger
from strategies.private.keystream import SEED_SIZE

SECRET_KEY, PUBLIC_KEY = "sealing.key", "auditor.pub"


class Keyring(Protocol):
    """Where a party of a private round gets its keys and its secret draws."""

    @property
    def run(self) -> str:
        """The run's id, to which seals are bound. A simulation has none."""

    @property
    def ledger(self) -> Path | None:
        """The auditor's record of opened masks. A simulation has none."""

    def secret_key(self) -> X25519PrivateKey:
        """The auditor's key, which opens the seals."""

    def public_key(self) -> X25519PublicKey:
        """Its public half, to which devices seal."""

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
        secret.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        key = X25519PrivateKey.generate()
        with open(os.open(secret, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    half = read_secret_key(secret).public_key()
    public.write_bytes(half.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo))
    return public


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
