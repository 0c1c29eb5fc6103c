"""The attacks of Fang, Cao, Jia and Gong (2020), with full knowledge of the honest updates."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from attacks.base import Attack, Context, require, squared_distances, uniform_like

_HALVINGS = 20


class FangKrum(Attack):
    """All send −λ · sign(mean), halving λ until Krum would choose them."""

    def collude(self, own: Tensor, honest: Tensor, context: Context) -> Tensor:
        attackers, count = len(own), len(own) + len(honest)
        direction, among = -honest.mean(dim=0).sign(), squared_distances(honest, honest)
        nearest = among.sqrt().sort(dim=1).values[:, 1 : max(1, len(honest) - 1)].sum(dim=1).min()
        # The paper's Theorem 1 bounds λ. Its first term needs an honest majority.
        bound = nearest / max(1, count - 2 * attackers - 1) + honest.double().norm(dim=1).max()
        neighbours = max(1, count - min(attackers, max(0, count - 3) // 2) - 2)
        for halvings in range(_HALVINGS):
            crafted = direction * float(bound / math.sqrt(len(direction)) / 2**halvings)
            across = squared_distances(crafted[None], honest).expand(attackers, -1)
            distances = torch.cat(
                [
                    torch.cat([across.new_zeros(attackers, attackers), across], 1),
                    torch.cat([across.T, among], 1),
                ]
            )
            if distances.sort(dim=1).values[:, 1 : neighbours + 1].sum(dim=1).argmin() < attackers:
                break
        return crafted


@dataclass
class FangTrimmedMean(Attack):
    """Each weight lies beyond the honest extreme against the mean update, by a factor up to b.

    Args:
        b: The largest factor by which a weight passes that extreme.
    """

    b: float = 2.0

    def __post_init__(self) -> None:
        require(self.b > 1, "b must be above 1")

    def collude(self, own: Tensor, honest: Tensor, context: Context) -> Tensor:
        rising = honest.mean(dim=0) > 0
        edge = context.weights + torch.where(rising, honest.amin(dim=0), honest.amax(dim=0))
        beyond = torch.where(rising == (edge > 0), edge / self.b, edge * self.b)
        return edge + uniform_like(own, context) * (beyond - edge) - context.weights
