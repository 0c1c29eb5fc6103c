"""Min-Max and Min-Sum (Shejwalkar and Houmansadr, 2021), which need not know the rule.

Both send mean + γ · direction with the largest γ that a bound admits. The bounds are quadratic
in γ, so it is solved for and not searched, and is right at any scale.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from attacks.base import Attack, Context, squared_distances
from attacks.statistical import spread


@dataclass
class _Bounded(Attack):
    direction: Literal["std", "unit", "sign"] = "std"

    def collude(self, own: Tensor, honest: Tensor, context: Context) -> Tensor:
        values = honest.double()
        mean = values.mean(dim=0)
        away = -{"std": spread(values), "unit": mean, "sign": mean.sign()}[self.direction]
        if not away.any():
            return mean.to(honest)
        away = away / away.norm()
        return (mean + self.reach(values - mean, away) * away).to(honest)

    def reach(self, centred: Tensor, away: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass
class MinMax(_Bounded):
    """As far out as no honest update is farther from it than two of them are apart.

    Args:
        direction: Against what to move: the standard deviation, the mean (`unit`), or its sign.
    """

    def reach(self, centred: Tensor, away: Tensor) -> Tensor:
        along, room = (
            centred @ away,
            squared_distances(centred, centred).max() - centred.square().sum(dim=1),
        )
        return (along + (along.square() + room).clamp(min=0).sqrt()).min()


@dataclass
class MinSum(_Bounded):
    """As far out as its squared distances sum to no more than some honest update's do.

    Args:
        direction: As for `MinMax`.
    """

    def reach(self, centred: Tensor, away: Tensor) -> Tensor:
        # A point at distance r from the mean has the sum n·r² + Σ‖centred‖².
        return torch.linalg.vector_norm(centred, dim=1).max()
