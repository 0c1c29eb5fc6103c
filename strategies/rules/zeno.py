"""Zeno (Xie, Koyejo and Gupta, 2019)."""

from dataclasses import dataclass

from torch import Tensor

from strategies.rules.base import Context, Tolerant, Verdict
from strategies.rules.limits import NonNegative
from strategies.rules.numerics.arithmetic import indicator, norms


@dataclass
class Zeno(Tolerant):
    """The mean of the n − f updates with the lowest root loss plus ρ‖update‖².

    Args:
        rho: ρ, the penalty on an update's squared norm.
    """

    rho: NonNegative = 0.0005

    needs_root = True

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        costs = context.losses_after(updates) + self.rho * norms(updates).square()
        best = costs.argsort(stable=True)[: len(updates) - self.f]
        return Verdict.of(indicator(best, updates), refusal="among the f worst for the root loss")
