"""What a device tells the auditor alone, sealed with HPKE (RFC 9180)."""

import struct
from dataclasses import dataclass
from functools import cached_property

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hpke import AEAD, KDF, KEM, Suite

from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import RefusedError, canonical, digest

_SUITE = Suite(KEM.X25519, KDF.HKDF_SHA256, AEAD.AES_256_GCM)
_CONTENT = struct.Struct("<32sfI")

SEALED_WORDS = (32 + _CONTENT.size + 16) // 4
"""A public key, the content and a tag, in units of four bytes."""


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
    def _model_digest(self) -> str:
        return digest(self.model.pack().tensors, {})

    def seal(self, secret: Secret, device: int, key: X25519PublicKey) -> bytes:
        """Encrypt a device's secret to the auditor's key, for this occasion alone."""
        content = _CONTENT.pack(secret.seed, secret.length, secret.fewest)
        return _SUITE.encrypt(content, key, self._label(device))

    def open(self, sealed: bytes, device: int, key: X25519PrivateKey) -> Secret:
        """The secret. Raises `RefusedError` if it was sealed for anything else."""
        try:
            return Secret(*_CONTENT.unpack(_SUITE.decrypt(sealed, key, self._label(device))))
        except InvalidTag:
            raise RefusedError(
                "its seed does not open: it was sealed for another auditor, device, round or model"
            ) from None

    def _label(self, device: int) -> bytes:
        bound = {"run": self.run, "round": self.round, "model": self._model_digest}
        return b"floa mask 1\n" + canonical({**bound, "device": device})
