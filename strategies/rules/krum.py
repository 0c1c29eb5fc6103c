"""Krum and Multi-Krum (Blanchard, El Mhamdi, Guerraoui and Stainer, 2017)."""

from dataclasses import dataclass

from torch import Tensor

from strategies.rules.base import Context, Tolerant, Verdict
from strategies.rules.limits import Whole
from strategies.rules.numerics.arithmetic import indicator
from strategies.rules.numerics.geometry import squared_distances

_REFUSAL = "far from its nearest neighbours"


def ranking(distances: Tensor, f: int, tie_break: Tensor) -> Tensor:
    """Rows by their sum of squared distances to the n − f − 2 nearest others, best first."""
    neighbours = max(1, len(distances) - f - 2)
    scores = distances.sort(dim=1).values[:, 1 : neighbours + 1].sum(dim=1)
    # Mutual nearest neighbours tie, and the order of the devices should not decide.
    order = tie_break.argsort(stable=True)
    return order[scores[order].argsort(stable=True)]


def _select(updates: Tensor, f: int, count: int) -> Verdict:
    distances = squared_distances(updates)
    best = ranking(distances, f, distances.sum(dim=1))[:count]
    return Verdict.of(indicator(best, updates), refusal=_REFUSAL)


@dataclass
class Krum(Tolerant):
    """The one update that lies closest to its n − f − 2 nearest neighbours."""

    def fewest_updates(self) -> tuple[int, str]:
        return 2 * self.f + 3, "2f + 3"

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        return _select(updates, self.f, 1)


@dataclass
class MultiKrum(Tolerant):
    """The mean of the m updates that Krum ranks best; m = 0 means n − f.

    Args:
        m: How many updates to average. With 0, n − f.
    """

    m: Whole = 0

    def fewest_updates(self) -> tuple[int, str]:
        return max(2 * self.f + 3, self.m), "max(2f + 3, m)"

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        return _select(updates, self.f, self.m or len(updates) - self.f)
