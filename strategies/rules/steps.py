"""Steps that come before a rule. Each replaces the updates with mixtures of them."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from strategies.rules.base import CannotAggregateError, Context
from strategies.rules.limits import Count, Options, Whole
from strategies.rules.numerics.arithmetic import clipping_factors, norms
from strategies.rules.numerics.geometry import squared_distances


class Step(Options):
    """What comes before a rule, as in "nnm+median": a linear map of the updates."""

    mixes: ClassVar[bool] = True
    """Whether a row of the result can hold several devices' updates."""

    keeps_devices: ClassVar[bool] = True
    """Whether row k of the result still stands for device k."""

    def mixing(self, updates: Tensor, context: Context) -> Tensor:
        """The `(m, n)` matrix M, not negative, for which the rule sees M · updates."""
        raise NotImplementedError

    def count_after(self, count: int) -> int:
        """How many rows the rule gets. Raises `CannotAggregateError` if `count` is too few."""
        return count


@dataclass
class _TolerantStep(Step):
    f: Whole = 0

    def count_after(self, count: int) -> int:
        if count <= self.f:
            raise CannotAggregateError(f"{type(self).__name__} needs n > f = {self.f}, not {count}")
        return count


@dataclass
class NearestNeighbourMixing(_TolerantStep):
    """Replace each update with the mean of its n − f nearest, itself too (Allouah et al., 2023).

    Args:
        f: The number of attackers to expect.
    """

    def mixing(self, updates: Tensor, context: Context) -> Tensor:
        distances, count = squared_distances(updates), len(updates) - self.f
        nearest = distances.argsort(dim=1, stable=True)[:, :count]
        return torch.zeros_like(distances).scatter_(1, nearest, 1 / count)


@dataclass
class AdaptiveRobustClipping(_TolerantStep):
    """Clip the ⌊2(f/n)(n − f)⌋ longest updates to the next one's norm (Allouah et al., 2025).

    Args:
        f: The number of attackers to expect.
    """

    mixes = False

    def mixing(self, updates: Tensor, context: Context) -> Tensor:
        lengths, count = norms(updates), len(updates)
        clipped = 2 * self.f * (count - self.f) // count
        return clipping_factors(lengths, lengths.sort().values[count - 1 - clipped]).diag()


@dataclass
class Bucketing(Step):
    """Replace the updates with the means of random buckets (Karimireddy et al., 2022).

    Args:
        bucket_size: How many updates each mean has.
    """

    bucket_size: Count = 2

    keeps_devices = False

    def count_after(self, count: int) -> int:
        return math.ceil(count / self.bucket_size)

    def mixing(self, updates: Tensor, context: Context) -> Tensor:
        devices = context.device_ids(updates)
        by_id = torch.tensor(sorted(range(len(devices)), key=devices.__getitem__))
        buckets = by_id[torch.randperm(len(devices), generator=context.generator)].split(
            self.bucket_size
        )
        matrix = torch.zeros(len(buckets), len(devices), dtype=torch.float64)
        for row, members in zip(matrix, buckets, strict=True):
            row[members] = 1 / len(members)
        return matrix.to(updates.device)
