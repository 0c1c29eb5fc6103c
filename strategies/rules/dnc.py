"""Divide and conquer (Shejwalkar and Houmansadr, 2021)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.rules.base import Context, Tolerant, Verdict
from strategies.rules.limits import Count, Iterations, Positive


@dataclass
class DnC(Tolerant):
    """Drop the c · f updates that lie farthest along a coordinate sample's main direction.

    Args:
        c: How many updates to drop, as a multiple of f.
        dimensions: How many coordinates a sample has.
        iterations: How many samples to draw. An update must pass in each.
    """

    c: Positive = 1.0
    dimensions: Count = 10_000
    iterations: Iterations = 1

    def fewest_updates(self) -> tuple[int, str]:
        return int(self.c * self.f) + 1, "c · f + 1"

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        count, size = updates.shape
        kept = updates.new_ones(count, dtype=torch.bool)
        for _ in range(self.iterations):
            sample = updates[:, context.sample(size, self.dimensions)].double()
            sample = sample - sample.mean(dim=0)
            # The projections on the top right singular vector are a multiple of the top left one.
            scores = torch.linalg.eigh(sample @ sample.T).eigenvectors[:, -1].square()
            kept[scores.argsort(stable=True)[count - int(self.c * self.f) :]] = False
        return Verdict.of(kept, refusal="an outlier along the main direction")
