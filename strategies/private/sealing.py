"""What a device tells the auditor alone: signed with Ed25519, and sealed with HPKE (RFC 9180)."""

import struct
from dataclasses import dataclass
from functools import cached_property

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hpke import AEAD, KDF, KEM, Suite

from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import RefusedError, canonical, digest

_SUITE = Suite(KEM.X25519, KDF.HKDF_SHA256, AEAD.AES_256_GCM)
_CONTENT = struct.Struct("<32sfI")

_SIGNED = struct.Struct(f"<{_CONTENT.size}s32s64s")  # the content, a public key and its signature

SEALED_WORDS = (32 + _SIGNED.size + 16) // 4
"""With HPKE's own key and tag, in units of four bytes."""

SHUT = "its seed does not open: it was sealed for another auditor, device, round or model"


@dataclass(frozen=True)
class Secret:
    """What a device seals to the auditor."""

    seed: bytes
    """Of the mask."""
    length: float
    """The update's, as its device claims."""
    fewest: int
    """How many devices its owner wants in the step."""


@dataclass(frozen=True)
class Occasion:
    """A seal opens for this alone.

    The model is part of it, since a server that gave all devices but one a model without
    gradients could read that one's update from the sum.
    """

    run: str
    round: int
    model: GlobalModel

    @cached_property
    def model_digest(self) -> str:
        """The SHA-256 of the model's weights and buffers."""
        return digest(self.model.pack().tensors, {})

    def seal(
        self, secret: Secret, device: int, auditor: X25519PublicKey, own: Ed25519PrivateKey
    ) -> bytes:
        """Sign a device's secret, and encrypt it to the auditor's key, for this occasion alone."""
        content, label = (
            _CONTENT.pack(secret.seed, secret.length, secret.fewest),
            self._label(device),
        )
        signature = own.sign(label + auditor.public_bytes_raw() + content)
        signed = _SIGNED.pack(content, own.public_key().public_bytes_raw(), signature)
        return _SUITE.encrypt(signed, auditor, label)

    def open(self, sealed: bytes, device: int, key: X25519PrivateKey) -> tuple[Secret, bytes]:
        """The secret, and the key that signed it. Raises `RefusedError` on another occasion."""
        label = self._label(device)
        try:
            content, signer, signature = _SIGNED.unpack(_SUITE.decrypt(sealed, key, label))
            message = label + key.public_key().public_bytes_raw() + content
            Ed25519PublicKey.from_public_bytes(signer).verify(signature, message)
        except (InvalidTag, ValueError, struct.error):
            raise RefusedError(SHUT) from None
        except InvalidSignature:
            raise RefusedError("its seal has a false signature") from None
        return Secret(*_CONTENT.unpack(content)), signer

    def _label(self, device: int) -> bytes:
        bound = {"run": self.run, "round": self.round, "model": self.model_digest}
        return b"floa mask 2\n" + canonical({**bound, "device": device})
