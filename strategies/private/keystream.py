"""Random numbers that nobody can foresee without the seed: AES-256 in counter mode."""

import hashlib

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from torch import Tensor

from strategies.private.keys import SEED_SIZE


def repeatable_seed(*key: int | str) -> bytes:
    """For a simulation, in place of a seed from the operating system."""
    return hashlib.sha256(repr(key).encode()).digest()


def derived(secret: bytes, *purpose: int | str) -> bytes:
    """A seed for this purpose, which tells nothing about the secret or its other seeds (HKDF)."""
    return HKDF(SHA256(), SEED_SIZE, None, repr(purpose).encode()).derive(secret)


class Keystream:
    """A seed makes one stream, so the counter can always start at 0."""

    def __init__(self, seed: bytes) -> None:
        self._cipher = Cipher(algorithms.AES256(seed), modes.CTR(bytes(16))).encryptor()

    def words(self, count: int, kind: str = "<u4") -> np.ndarray:
        """The next `count` numbers, uniform over their type."""
        found = np.zeros(count, kind)
        self._cipher.update_into(own := found.view(np.uint8).data, own)
        return found

    def uniform(self, count: int) -> np.ndarray:
        """In float64, and strictly between 0 and 1."""
        return self._uniform(count, torch.device("cpu")).numpy()

    def normal(self, count: int, device: torch.device) -> Tensor:
        """Standard normal numbers in float64, computed on `device` from the cipher's bits.

        The bits come from the host, since a GPU's own generator has a seed of 64 bits and is not
        made to keep it secret. So a seed also gives the same numbers on every device.
        """
        uniform = self._uniform(count, device)
        return torch.special.ndtri(uniform, out=uniform)

    def _uniform(self, count: int, device: torch.device) -> Tensor:
        """The middle of the interval that each word's upper 52 bits name."""
        words = torch.from_numpy(self.words(count, "<i8")).to(device)
        upper = words.bitwise_right_shift_(12).bitwise_and_(2**52 - 1)  # the shift copies the sign
        return upper.double().add_(0.5).div_(2**52)
