"""AlignIns (Xu, Zhang and Hu, 2025)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.rules.base import Context, Rule, Verdict
from strategies.rules.limits import Positive, Share
from strategies.rules.numerics.arithmetic import (
    clipping_factors,
    cosines,
    median,
    near_median,
    norms,
)
from strategies.rules.numerics.kernels.tensor import top_mask


@dataclass
class AlignIns(Rule):
    """Keep updates whose cosine with the model, and agreement in sign, are near the median's.

    Args:
        share: The share of an update's largest values whose signs are compared with the majority's.
        radius: How many standard deviations from the median still pass.
    """

    share: Share = 0.3
    radius: Positive = 1.0

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        weights = torch.zeros_like(updates[0]) if context.weights is None else context.weights
        keep = math.ceil(round(self.share * updates.shape[1], 6))
        majority = sum((update.sign() for update in updates), torch.zeros_like(weights)).sign()
        agreeing = [(top_mask(u.abs(), keep) & (u.sign() == majority)).sum() for u in updates]
        tests = {
            "its cosine with the model is unusual": near_median(
                cosines(updates, weights), self.radius
            ),
            "its agreement in sign is unusual": near_median(
                torch.stack(agreeing).double(), self.radius
            ),
        }
        kept, lengths = Verdict.passing(tests).scores > 0, norms(updates)
        return Verdict.passing(
            tests, clipping_factors(lengths, median(lengths[kept]) if kept.any() else 0)
        )
