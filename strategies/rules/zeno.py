"""Zeno (Xie, Koyejo and Gupta, 2019)."""

from dataclasses import dataclass

from torch import Tensor

from strategies.rules.base import Context, Tolerant, Verdict, require
from strategies.rules.numerics.arithmetic import indicator, norms


@dataclass
class Zeno(Tolerant):
    """The mean of the n − f updates with the lowest root loss plus ρ‖update‖².

    Args:
        rho: ρ, the penalty on an update's squared norm.
    """

    rho: float = 0.0005

    needs_root = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.rho >= 0, "rho must not be negative")

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        costs = context.losses_after(updates) + self.rho * norms(updates).square()
        best = costs.argsort(stable=True)[: len(updates) - self.f]
        return Verdict.of(indicator(best, updates), refusal="among the f worst for the root loss")
