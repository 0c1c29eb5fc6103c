"""Weights that follow the devices' numbers of rows, and the limits on what a claim can buy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.rules.numerics.shares import within

MOST_ROWS = 2**40
"""About 10¹². A power of 2, so that rounding a count to a power of √2 keeps it within."""
HALF = 0.5

_FEWEST_FOR_A_CAP = 3


@dataclass(frozen=True)
class Sizes:
    """How many rows each device has. Every tensor here is in float64 on the CPU.

    Attributes:
        rows: Of each device whose update was admitted, by id, and at least 1.
        most: The largest share of a step that one of three or more trusted updates may have.
    """

    rows: Mapping[int, int]
    most: float = HALF

    @classmethod
    def of_round(
        cls, rows: Mapping[int, int], admitted: Sequence[int], most: float = HALF
    ) -> "Sizes | None":
        """The sizes of the `admitted` devices, from the `rows` of the whole federation.

        None if only one or two are left of three or more, so that no dropout frees a large site
        from the cap. A device that has just left the federation counts as one row.
        """
        if len(admitted) < _FEWEST_FOR_A_CAP <= len(rows):
            return None
        return cls({device: rows.get(device, 1) for device in admitted}, most)

    def dues(self, devices: Sequence[int]) -> Tensor:
        """Each device's share of the rows of `devices`, with none over the cap.

        Two that are left of three or more get half each, so that no refusal lifts the cap.

        >>> Sizes({0: 9400, 1: 300, 2: 100}).dues([0, 1, 2])
        tensor([0.5000, 0.3750, 0.1250], dtype=torch.float64)
        """
        rows = torch.tensor([self.rows[device] for device in devices], dtype=torch.float64)
        if len(devices) < _FEWEST_FOR_A_CAP <= len(self.rows):
            return torch.ones_like(rows) / len(rows)
        return capped(rows, self.most)

    def weigh(self, devices: Sequence[int], scores: Tensor) -> tuple[Tensor, Tensor]:
        """The weights of trusted updates with these scores, and a factor on each one's scale.

        A weight follows score × due. It is at most the cap, and at most the score over the best
        score, so that neither its own rows nor another's cap lifts an update that scored low.
        If those limits add up to less than 1, the factors shorten the step to keep them.
        """
        cap = cap_among(len(scores), self.most)
        limits = (scores / scores.max()).clamp(1e-30, cap)
        if limits.sum() < 1:
            weights = capped(limits, self.most)
            return weights, limits / weights
        wanted = scores * self.dues(devices)
        return within(wanted / wanted.sum(), 0 * limits, limits), torch.ones_like(limits)


def cap_among(count: int, most: float = HALF) -> float:
    """The largest share for one of `count` trusted updates. One or two have no cap."""
    return max(most, 1 / count) if count >= _FEWEST_FOR_A_CAP else 1.0


def capped(amounts: Tensor, most: float = HALF) -> Tensor:
    """Shares that follow `amounts`, with none over the cap. An amount of 0 gets nothing."""
    shares, kept = torch.zeros_like(amounts), amounts > 0
    if len(own := amounts[kept]):
        caps = torch.full_like(own, cap_among(len(own), most))
        shares[kept] = within(own / own.sum(), 0 * caps, caps)
    return shares
