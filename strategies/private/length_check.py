"""The check on a masked update's length, which shows the auditor nothing but that length.

Server and auditor each hold a part of the update's sketch s. The auditor must not see s, from which
it could rebuild a small device's examples. So it gets Gs, for a random matrix G that it never
learns. Each of those numbers is a sum of many terms, and so a normal draw that is as large as s.

The device deals what that takes, before the sketch is drawn. All is modulo 2³²:

1. The device gives the server G and Δ = Gu − v. The auditor derives u and v from the mask's seed.
2. The auditor sends its part of s, plus ru. The odd number r is drawn with the sketch.
3. The server adds its own part, applies G, and subtracts rΔ. That gives Gs + rv.
4. The auditor subtracts rv.

An error in Δ is multiplied by r, and so looks like an update that is far too long.
"""

import numpy as np

from strategies.private.keys import SEED_SIZE
from strategies.private.keystream import Keystream, derived
from strategies.private.measuring import SKETCH_SIZE, SKETCHES

MIXED_SIZE = 512
"""The rows of G. With fewer, an honest update would too often look too long."""

_SEED_WORDS = SEED_SIZE // 4
DEAL_WORDS = _SEED_WORDS + MIXED_SIZE

_VARIANCE = 0.5  # of an entry of G


def deal(mask_seed: bytes, matrix_seed: bytes) -> np.ndarray:
    """Step 1: what the server gets, as `DEAL_WORDS` values."""
    before, after = _pads(mask_seed)
    offset = _matrix(matrix_seed) @ before - after
    return np.concatenate([np.frombuffer(matrix_seed, "<i4"), offset])


def padded(sketch_of_mask: np.ndarray, mask_seed: bytes, sketch_seed: bytes) -> np.ndarray:
    """Step 2."""
    return sketch_of_mask + _challenge(sketch_seed) * _pads(mask_seed)[0]


def mixed(padded_sketch: np.ndarray, dealt: np.ndarray, sketch_seed: bytes) -> np.ndarray:
    """Step 3, for the sum of both parties' parts."""
    matrix, offset = _matrix(dealt[:_SEED_WORDS].tobytes()), dealt[_SEED_WORDS:]
    return matrix @ padded_sketch - _challenge(sketch_seed) * offset


def length_of(mixed_sketch: np.ndarray, mask_seed: bytes, sketch_seed: bytes) -> float:
    """Step 4: the update's length in whole numbers, to within about 5%."""
    draws = mixed_sketch - _challenge(sketch_seed) * _pads(mask_seed)[1]
    return float(np.linalg.norm(draws.astype(float)) / (MIXED_SIZE * _VARIANCE * SKETCHES) ** 0.5)


def _pads(mask_seed: bytes) -> list[np.ndarray]:
    words = Keystream(derived(mask_seed, "pads")).words(SKETCH_SIZE + MIXED_SIZE, "<i4")
    return np.split(words, [SKETCH_SIZE])


def _challenge(sketch_seed: bytes) -> np.ndarray:
    return Keystream(derived(sketch_seed, "challenge")).words(1, "<i4") | 1


def _matrix(seed: bytes) -> np.ndarray:
    """Each entry is the difference of two bits. Half are 0, so no wrapped value cancels in all."""
    bits = np.unpackbits(Keystream(seed).words(MIXED_SIZE * SKETCH_SIZE // 4, "u1"))
    plus, minus = bits.view(np.int8).reshape(2, MIXED_SIZE, SKETCH_SIZE)
    return (plus - minus).astype(np.int32)
