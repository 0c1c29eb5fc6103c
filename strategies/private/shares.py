"""A device's upload: its update's direction in whole numbers, less a mask, modulo 2³²."""

import secrets
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from torch import Tensor

from strategies.private.contributors import FEWEST
from strategies.private.keys import SEED_SIZE
from strategies.private.keystream import Keystream, derived
from strategies.private.length_check import DEAL_WORDS, deal
from strategies.private.sealing import SEALED_WORDS, Occasion, Secret
from strategies.protocol.admission import check_form, check_update
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import PROTOCOL_VERSION, Packet, RefusedError
from strategies.protocol.updates import Upload
from strategies.rules.numerics.arithmetic import column_blocks, norm

LENGTH = 1 << 16
"""Of every update once it is in whole numbers."""

_HEADER = {"version": PROTOCOL_VERSION, "holds": "share"}


class Parts(NamedTuple):
    """Of an upload. They travel as one array, since Flower frames each with hundreds of bytes."""

    share: np.ndarray
    seal: np.ndarray
    deal: np.ndarray

    @classmethod
    def of(cls, upload: Tensor) -> "Parts":
        """Views of the upload's one array."""
        return cls(*np.split(upload.numpy(), [-SEALED_WORDS - DEAL_WORDS, -DEAL_WORDS]))


def rounded(vector: Tensor, length: int, seed: bytes) -> np.ndarray:
    """Scaled to `length`, and rounded at random so that small values count on average."""
    vector, factor = vector.detach().cpu(), length / (float(norm(vector)) or 1)
    whole, draws = np.empty(len(vector), np.int32), Keystream(seed)
    for block in column_blocks(vector[None]):
        scaled = vector[block].double().numpy() * factor
        scaled += draws.words(len(scaled), "<u2") * 2.0**-16
        whole[block] = np.floor(scaled, out=scaled)
    return whole


@dataclass(frozen=True)
class Masker:
    """Masks a device's updates.

    Attributes:
        auditor: The key to which it seals each mask's seed.
        key: With which it signs that seed.
        fewest: How many devices its owner wants in a step.
    """

    auditor: X25519PublicKey
    key: Ed25519PrivateKey
    fewest: int = FEWEST

    def mask(
        self, update: Tensor, occasion: Occasion, device: int, draws: bytes | None = None
    ) -> Packet:
        """The masked update, its seal and its deal for the check on its length.

        The mask is always fresh. It cancels exactly, so a simulation fixes only the other `draws`.
        """
        draws = draws or secrets.token_bytes(SEED_SIZE)
        length = float(norm(update))
        check_update(update, length * length)
        values = rounded(update, LENGTH, derived(draws, "rounding"))
        return self.mask_values(values, length, occasion, device, derived(draws, "matrix"))

    def mask_values(
        self, values: np.ndarray, length: float, occasion: Occasion, device: int, matrix: bytes
    ) -> Packet:
        """Mask an update that is in whole numbers already, and claim `length` for it."""
        seed = secrets.token_bytes(SEED_SIZE)
        sealed = occasion.seal(Secret(seed, length, self.fewest), device, self.auditor, self.key)
        share = values - Keystream(seed).words(len(values), "<i4")
        parts = Parts(share, np.frombuffer(sealed, "<i4"), deal(seed, matrix))
        return Packet(_HEADER, {"update": torch.from_numpy(np.concatenate(parts))})


def admit_share(packet: Packet, model: GlobalModel) -> Upload:
    """Check a masked update's form. Any values may be a share, and only the audit can tell."""
    packet.check_version()
    if packet.header.get("holds") != "share":
        raise RefusedError("it is not masked, and this run is private")
    size = model.layout.size + SEALED_WORDS + DEAL_WORDS
    check_form(packet.tensors, {"update": ((size,), torch.int32)})
    return Upload(packet.tensors["update"], None, {}, Packet(_HEADER, packet.tensors))


def unmasked(packet: Packet, occasion: Occasion, device: int, key: X25519PrivateKey) -> Tensor:
    """What a server and an auditor that collude would learn."""
    share, sealed, _ = Parts.of(packet.tensors["update"])
    secret, _ = occasion.open(sealed.tobytes(), device, key)
    values = share + Keystream(secret.seed).words(len(share), "<i4")
    return torch.from_numpy(values * (secret.length / LENGTH)).float()
