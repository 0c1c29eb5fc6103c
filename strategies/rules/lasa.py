"""LASA, layer-adaptive sparsified aggregation (Xu, Zhang and Hu, 2025)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.rules.base import Context, Outcome, Rule, Verdict
from strategies.rules.limits import BelowOne, Positive
from strategies.rules.numerics.arithmetic import near_median, norms, ratio, weighted_sum
from strategies.rules.numerics.kernels.tensor import top_mask


@dataclass
class LASA(Rule):
    """Zero each update's smallest values; average, by layer, those of usual norm and signs.

    Args:
        sparsity: The share of each update's values that are set to 0.
        magnitude: How many standard deviations a layer's norm may lie from the median.
        direction: The same for its share of positive values.
    """

    sparsity: BelowOne = 0.3
    magnitude: Positive = 2.0
    direction: Positive = 1.0

    def aggregate(self, updates: Tensor, context: Context) -> Outcome:
        size = updates.shape[1]
        keep = size - int(self.sparsity * size)
        sparse = torch.stack([update * top_mask(update.abs(), keep) for update in updates])
        steps, shares = [], updates.new_zeros(len(updates), dtype=torch.float64)
        for layer in sparse.split(list(context.layout.sizes) if context.layout else size, dim=1):
            positive = ratio((layer > 0).sum(dim=1).double(), (layer != 0).sum(dim=1))
            kept = near_median(norms(layer), self.magnitude) & near_median(positive, self.direction)
            weights = ratio(kept.double(), kept.sum())
            steps.append(weighted_sum(weights, layer))
            shares += weights * layer.shape[1] / size
        return Outcome(torch.cat(steps), Verdict.of(shares, refusal="unusual in every layer"))
