"""Which devices take part in a round (Algorithm 1, line 4)."""

from collections.abc import Sequence

import torch

from strategies.seeding import generator


def share_of(count: int, fraction: float) -> int:
    """`fraction` of `count`, rounded to the nearest whole number, halves upward."""
    return int(count * fraction + 0.5 + 1e-9)


def round_size(count: int, fraction: float) -> int:
    """How many of `count` devices train in a round: that fraction, and at least one."""
    return min(count, max(1, share_of(count, fraction)))


def select_devices(
    devices: Sequence[int], fraction: float, seed: int, round_: int, fewest: int = 1
) -> list[int]:
    """A round's random sample of the devices, sorted: at least `fewest`, if there are so many."""
    ordered = sorted(devices)
    drawn = torch.randperm(len(ordered), generator=generator(seed, "selection", round_))
    return sorted(
        ordered[i] for i in drawn[: max(fewest, round_size(len(ordered), fraction))].tolist()
    )
