"""A reconstruction of FLgym (Xiao et al., 2026) from a summary, not the authors' method."""

from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.rules.base import Context, Verdict
from strategies.rules.limits import Count
from strategies.rules.memory import Remembering
from strategies.rules.numerics.arithmetic import median
from strategies.rules.numerics.geometry import pairwise_cosines
from strategies.rules.numerics.kernels import gram

_SUSPECT, _BYZANTINE = 0.5, 1.5  # standard deviations below the median similarity
_ROUNDING = 1e-9


@dataclass
class FLgym(Remembering):
    """A reconstruction: sort by shallow layers' cosines, vouch for suspects, forgive over time.

    Args:
        layers: How many of the model's first tensors count as shallow.
        window: How many of a device's last verdicts make its trust.
    """

    layers: Count = 2
    window: Count = 5

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        shallow = sum(context.layout.sizes[: self.layers]) if context.layout else None
        cosines = pairwise_cosines(gram(updates[:, :shallow])).fill_diagonal_(0)
        similarity = cosines.mean(dim=1)
        shortfall, spread = (
            median(similarity) - similarity - _ROUNDING,
            similarity.std(correction=0),
        )
        benign = shortfall <= _SUSPECT * spread
        # A suspect passes if it is as close to a benign device as benign devices usually are.
        closest = cosines[:, benign].amax(dim=1)
        passed = benign | (
            (shortfall <= _BYZANTINE * spread) & (closest >= median(closest[benign]))
        )
        trust = []
        for device, now in zip(context.device_ids(updates), passed.double(), strict=True):
            record = torch.cat(
                [self.recall(f"record/{device}", now.new_ones(self.window))[1:], now[None]]
            )
            self.memory[f"record/{device}"] = record
            trust.append(now * record.mean())
        return Verdict.of(torch.stack(trust), refusal="its shallow layers are unlike the others'")
