"""Rules that average the n − f updates which fit together best."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations, islice

import torch
from torch import Tensor

from strategies.rules.base import CannotAggregateError, Context, NeedsMajority, Verdict
from strategies.rules.limits import Whole
from strategies.rules.numerics.arithmetic import indicator
from strategies.rules.numerics.geometry import squared_distances

_MOST_SUBSETS, _VALUES_AT_ONCE = 200_000, 1 << 21


@dataclass
class MDA(NeedsMajority):
    """Minimum-diameter averaging: the subset with the least diameter (El Mhamdi et al., 2020)."""

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        best = _best_subset(updates, self.f, lambda distances: distances.amax(dim=(1, 2)))
        return Verdict.of(indicator(best, updates), refusal="outside the tightest group")


@dataclass
class SMEA(NeedsMajority):
    """The subset whose covariance has the smallest largest eigenvalue (Allouah et al., 2023)."""

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        best = _best_subset(updates, self.f, _largest_eigenvalues)
        return Verdict.of(indicator(best, updates), refusal="outside the group that varies least")


@dataclass
class MoNNA(NeedsMajority):
    """The n − f updates that lie nearest to one of them (Farhadkhani et al., 2023).

    The paper's nodes each take their own update. A server has none, so it has to trust one.

    Args:
        pivot: That update's position in the round, in the order of the devices' ids.
    """

    pivot: Whole = 0

    def fewest_updates(self) -> tuple[int, str]:
        return max(2 * self.f, self.pivot) + 1, "max(2f, pivot) + 1"

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        nearest = squared_distances(updates)[self.pivot].argsort(stable=True)
        kept = nearest[: len(updates) - self.f]
        return Verdict.of(indicator(kept, updates), refusal="far from the pivot's update")


@dataclass
class CAF(NeedsMajority):
    """The covariance-bound agnostic filter (Allouah et al., 2025).

    It lowers the weights along the direction of most variance, until n − 2f are left, and takes
    those at which that variance was least.
    """

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        distances = squared_distances(updates).cpu()
        weights = best = distances.new_ones(len(updates))
        least = math.inf
        while weights.sum() > len(updates) - 2 * self.f:
            rows = weights.nonzero()[:, 0]
            shares = weights[rows] / weights.sum()
            centred, roots = _centred(distances[rows][:, rows], shares), shares.sqrt()
            values, vectors = torch.linalg.eigh(roots[:, None] * centred * roots)
            if values[-1] < least:
                best, least = weights, float(values[-1])
            if not (squares := (centred @ (roots * vectors[:, -1])).square()).any():
                break
            weights = weights.index_put((rows,), weights[rows] * (1 - squares / squares.max()))
        return Verdict.of(best.to(updates.device), refusal="an outlier along the main direction")


def _best_subset(updates: Tensor, f: int, cost: Callable[[Tensor], Tensor]) -> Tensor:
    """The n − f rows with the least `cost`, which gets a batch of subsets' squared distances."""
    if (count := math.comb(len(updates), f)) > _MOST_SUBSETS:
        raise CannotAggregateError(
            f"{len(updates)} updates with f = {f} have {count:.2g} subsets, and this rule tries "
            f"{_MOST_SUBSETS:,} at most"
        )
    distances, size, found = squared_distances(updates).cpu(), len(updates) - f, []
    subsets = combinations(range(len(updates)), size)
    while batch := list(islice(subsets, max(1, _VALUES_AT_ONCE // size**2))):
        rows = torch.tensor(batch)
        least, best = cost(distances[rows[:, :, None], rows[:, None]]).min(dim=0)
        found.append((float(least), batch[int(best)]))
    return torch.tensor(min(found)[1], device=updates.device)


def _largest_eigenvalues(distances: Tensor) -> Tensor:
    shares = distances.new_full(distances.shape[-1:], 1 / distances.shape[-1])
    values: Tensor = torch.linalg.eigvalsh(_centred(distances, shares))
    return values[:, -1]


def _centred(distances: Tensor, shares: Tensor) -> Tensor:
    """From squared distances, the points' inner products about their mean with these shares."""
    means = distances @ shares
    middle = (means @ shares)[..., None, None]
    return (means[..., :, None] + means[..., None, :] - distances - middle) / 2
