"""Rules that bound each update's pull, and refuse nobody."""

from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.rules.base import Context, Outcome, Rule, Verdict
from strategies.rules.limits import Iterations, NonNegative, Positive
from strategies.rules.memory import Remembering
from strategies.rules.numerics.arithmetic import clipping_factors, median, norms, weighted_sum


@dataclass
class NormClipping(Rule):
    """The mean of the updates clipped to `bound` (Sun et al., 2019); 0 means the median norm.

    Args:
        bound: The largest norm. With 0, each round's median.
    """

    bound: NonNegative = 0.0

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        lengths = norms(updates)
        factors = clipping_factors(lengths, self.bound or median(lengths))
        return Verdict.of(torch.ones_like(factors), factors)


@dataclass
class CenteredClipping(Remembering):
    """From the last step v, repeat v += mean of (update − v) clipped to τ (Karimireddy, 2021).

    Args:
        tau: The clipping radius, τ.
        iterations: How often the step is repeated in a round.
    """

    tau: Positive = 1.0
    iterations: Iterations = 1

    tracks_devices = False

    def aggregate(self, updates: Tensor, context: Context) -> Outcome:
        centre = self.recall("centre", torch.zeros_like(updates[0]))
        for _ in range(self.iterations):
            offsets = updates - centre
            factors = clipping_factors(norms(offsets), self.tau)
            centre = centre + weighted_sum(factors / len(updates), offsets)
        self.memory["centre"] = centre.clone()
        return Outcome(centre, Verdict.of(torch.ones_like(factors), factors))
