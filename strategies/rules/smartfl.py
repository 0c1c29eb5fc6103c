"""SmartFL (Xiao et al., arXiv 2211.05554)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from strategies.rules.base import Context, Needs, Rule, Verdict
from strategies.rules.limits import Iterations, Positive
from strategies.rules.numerics.fitting import Adam, loss_slopes


@dataclass
class SmartFL(Rule):
    """The convex combination of the updates that projected Adam finds best for the root loss.

    Args:
        steps: Adam's steps in each round.
        rate: Its learning rate.
    """

    steps: Iterations = 20
    rate: Positive = 0.01

    needs_root = True
    declared = Needs(scores_are_final=True)

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        root, start = context.require_root(), context.require_weights()
        weights = torch.full((len(updates),), 1 / len(updates), dtype=torch.float64)
        if sizes := context.sizes:  # the fit starts from them, and afterwards only their cap holds
            weights = sizes.dues(context.device_ids(updates))
            context = replace(context, sizes=replace(sizes, rows=dict.fromkeys(sizes.rows, 1)))
        adam = Adam(self.rate)
        for _ in range(self.steps):
            weights = onto_simplex(
                weights - adam.step(loss_slopes(root.loss, start, updates, weights))
            )
        refusal = "it does not lower the root loss"
        return context.sized(Verdict.of(weights.to(updates.device), refusal=refusal))


def onto_simplex(point: Tensor) -> Tensor:
    """The nearest vector that is not negative and sums to 1."""
    ordered = point.sort(descending=True).values
    return (point - ((ordered.cumsum(0) - 1) / torch.arange(1, len(point) + 1)).max()).clamp(min=0)
