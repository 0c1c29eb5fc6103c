"""Random streams that depend only on what they are for, never on the order of work."""

import hashlib
import secrets

import torch


def derive_seed(*key: int | str) -> int:
    """Turn a key such as (seed, "batches", round, device) into a 63-bit seed."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def generator(*key: int | str, device: torch.device | str = "cpu") -> torch.Generator:
    """A generator that is seeded by `derive_seed` of the key."""
    return torch.Generator(device).manual_seed(derive_seed(*key))


def secret_seed() -> int:
    """In place of a seed that others know, for draws that they must not foresee."""
    return secrets.randbits(256)
