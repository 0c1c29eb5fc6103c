"""An auditor vouches for its next key, so that whoever trusts the old one can trust the new."""

from contextlib import suppress

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import load_ssh_public_key

_PURPOSE = b"floa auditor's next key 1\n"


def endorse(old: Ed25519PrivateKey, new: str) -> str:
    """The old key's signature of the new public key, in hexadecimal."""
    return old.sign(_PURPOSE + new.encode()).hex()


def is_endorsed(old: str, new: str, endorsement: str) -> bool:
    """Whether the `old` public key made this endorsement of the `new` one."""
    with suppress(InvalidSignature, ValueError):
        if isinstance(key := load_ssh_public_key(old.encode()), Ed25519PublicKey):
            key.verify(bytes.fromhex(endorsement), _PURPOSE + new.encode())
            return True
    return False
