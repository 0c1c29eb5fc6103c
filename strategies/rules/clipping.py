"""Rules that bound each update's pull, and refuse nobody."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.rules.base import Context, Outcome, Rule, Verdict, require, require_iterations
from strategies.rules.numerics.arithmetic import clipping_factors, median, norms, weighted_sum


@dataclass
class NormClipping(Rule):
    """The mean of the updates clipped to `bound` (Sun et al., 2019); 0 means the median norm."""

    bound: float = 0.0

    def __post_init__(self) -> None:
        require(self.bound >= 0, "bound must not be negative")

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        lengths = norms(updates)
        factors = clipping_factors(lengths, self.bound or median(lengths))
        return Verdict.of(torch.ones_like(factors), factors)


@dataclass
class CenteredClipping(Rule):
    """From the last step v, repeat v += mean of (update − v) clipped to τ (Karimireddy, 2021)."""

    tau: float = 1.0
    iterations: int = 1

    def __post_init__(self) -> None:
        require(self.tau > 0, "tau must be above 0")
        require_iterations("iterations", self.iterations)
        self._centre: Tensor | None = None

    def aggregate(self, updates: Tensor, context: Context) -> Outcome:
        centre = torch.zeros_like(updates[0]) if self._centre is None else self._centre.to(updates)
        for _ in range(self.iterations):
            offsets = updates - centre
            factors = clipping_factors(norms(offsets), self.tau)
            centre = centre + weighted_sum(factors / len(updates), offsets)
        self._centre = centre.clone()
        return Outcome(centre, Verdict.of(torch.ones_like(factors), factors))

    def state_dict(self) -> dict[str, Tensor]:
        return {} if self._centre is None else {"centre": self._centre}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._centre = state.get("centre")
