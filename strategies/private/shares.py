"""A device's upload: its update's direction in whole numbers, less a mask, modulo 2³²."""

import secrets
from dataclasses import dataclass

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from torch import Tensor

from strategies.private.contributors import FEWEST
from strategies.private.keystream import SEED_SIZE, Keystream
from strategies.private.measuring import SKETCH_SIZE
from strategies.private.sealing import SEALED_WORDS, Occasion, Secret
from strategies.protocol.admission import check_form, check_update
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import PROTOCOL_VERSION, Packet, RefusedError
from strategies.protocol.updates import Upload
from strategies.rules.numerics.arithmetic import column_blocks, norm
from strategies.rules.updates import MOST_DIRECTIONS

LENGTH = 1 << 16
"""Of every update once it is in whole numbers."""
SMALLEST_MODEL = 10 * (SKETCH_SIZE + MOST_DIRECTIONS)

_HEADER = {"version": PROTOCOL_VERSION, "holds": "share"}


def require_hidden(size: int) -> None:
    """Refuse a model so small that one round's numbers would nearly give each update away.

    A larger one does not hide a small device's examples, which are far fewer unknowns.
    """
    if size < SMALLEST_MODEL:
        raise ValueError(
            f"a private model needs {SMALLEST_MODEL:,} trained values, and this one has {size:,}: "
            f"the auditor learns up to {SKETCH_SIZE + MOST_DIRECTIONS} numbers about each update"
        )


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
        fewest: How many devices its owner wants in a step.
    """

    auditor: X25519PublicKey
    fewest: int = FEWEST

    def mask(
        self, update: Tensor, occasion: Occasion, device: int, rounding: bytes | None = None
    ) -> Packet:
        """The masked update and its seal. `rounding` seeds the rounding to whole numbers.

        The mask is always fresh. It cancels exactly, so a simulation fixes `rounding` alone.
        """
        require_hidden(len(update))
        length = float(norm(update))
        check_update(update, length * length)
        values = rounded(update, LENGTH, rounding or secrets.token_bytes(SEED_SIZE))
        return self.mask_values(values, length, occasion, device)

    def mask_values(
        self, values: np.ndarray, length: float, occasion: Occasion, device: int
    ) -> Packet:
        """Mask an update that is in whole numbers already, and claim `length` for it."""
        seed = secrets.token_bytes(SEED_SIZE)
        sealed = occasion.seal(Secret(seed, length, self.fewest), device, self.auditor)
        share = values - Keystream(seed).words(len(values), "<i4")
        # In one array, since Flower frames each with more bytes than the seal has.
        both = np.concatenate([share, np.frombuffer(sealed, "<i4")])
        return Packet(_HEADER, {"update": torch.from_numpy(both)})


def admit_share(packet: Packet, model: GlobalModel) -> Upload:
    """Check a masked update's form. Any values may be a share, and only the audit can tell."""
    packet.check_version()
    if packet.header.get("holds") != "share":
        raise RefusedError("it is not masked, and this run is private")
    check_form(packet.tensors, {"update": ((model.layout.size + SEALED_WORDS,), torch.int32)})
    return Upload(packet.tensors["update"], None, {}, Packet(_HEADER, packet.tensors))


def unmasked(packet: Packet, occasion: Occasion, device: int, key: X25519PrivateKey) -> Tensor:
    """What a server and an auditor that collude would learn."""
    share, sealed = np.split(packet.tensors["update"].numpy(), [-SEALED_WORDS])
    secret = occasion.open(sealed.tobytes(), device, key)
    values = share + Keystream(secret.seed).words(len(share), "<i4")
    return torch.from_numpy(values * (secret.length / LENGTH)).float()
