"""Shares of a step that sum to 1, and stay within limits."""

import torch
from torch import Tensor


def within(weights: Tensor, least: Tensor, most: Tensor) -> Tensor:
    """The multiple of `weights` that sums to 1 once each is held between its limits."""
    weights = weights.clamp(min=1e-30)
    # The sum is linear between the factors at which some weight meets a limit.
    factors = torch.cat([least / weights, most / weights]).sort().values
    sums = (factors[:, None] * weights).clamp(least, most).sum(dim=1)
    above = int((sums < 1).sum().clamp(1, len(sums) - 1))
    low, high = sums[above - 1], sums[above]
    between = ((1 - low) / (high - low)).nan_to_num().clamp(0, 1)
    return (torch.lerp(factors[above - 1], factors[above], between) * weights).clamp(least, most)
