"""The geometric median by the smoothed Weiszfeld algorithm (Pillutla, Kakade and Harchaoui)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.rules.base import Context, Needs, Rule, Verdict
from strategies.rules.limits import Iterations
from strategies.rules.numerics.geometry import squared_distances

_SMOOTHING = 1e-6
_CONVERGED = 1e-9


@dataclass
class GeometricMedian(Rule):
    """The point with the least sum of distances to the updates.

    Args:
        iterations: The most steps of Weiszfeld's algorithm, which stops once it has converged.
    """

    iterations: Iterations = 200

    declared = Needs(scores_are_final=True)  # other weights would give no median

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        # The iterate is a weighted mean, so its distances follow from those between the updates.
        squares = squared_distances(updates).cpu()
        typical = squares.sort(dim=1).values[:, len(squares) // 2].sqrt()
        if typical.min() == 0:  # most updates are one point, which is then the median
            return Verdict.of((typical == 0).to(updates.device), refusal="outside the majority")
        floor, weights = _SMOOTHING * typical.min(), _normalised(1 / typical)
        for _ in range(self.iterations):
            towards = squares @ weights
            distances = (towards - weights @ towards / 2).clamp(min=0).sqrt()
            weights, before = _normalised(1 / torch.maximum(distances, floor)), weights
            if ((weights - before).abs() <= _CONVERGED * before).all():
                break
        return Verdict.of(weights.to(updates.device))


def _normalised(values: Tensor) -> Tensor:
    return values / values.sum()
