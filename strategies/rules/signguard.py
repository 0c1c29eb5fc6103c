"""SignGuard (Xu, Huang, Song and Lan, 2022)."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from strategies.rules.base import Context, Rule, Verdict, require
from strategies.rules.limits import Share
from strategies.rules.numerics.arithmetic import clipping_factors, median, norms


@dataclass
class SignGuard(Rule):
    """Keep the largest cluster of sign statistics, if near the median norm; clip to that norm.

    Args:
        lower: The least norm, as a multiple of the median.
        upper: The largest.
        share: The share of the coordinates whose signs are counted.
    """

    lower: float = 0.1
    upper: float = 3.0
    share: Share = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.lower <= 1 <= self.upper, "lower and upper must lie either side of 1")

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        lengths, size = norms(updates), updates.shape[1]
        typical = median(lengths)
        signs = updates[:, context.sample(size, math.ceil(self.share * size))].sign()
        statistics = torch.stack([(signs == sign).double().mean(dim=1) for sign in (1, 0, -1)], 1)
        clustered = torch.from_numpy(_largest_cluster(statistics.cpu().numpy()))
        return Verdict.passing(
            {
                "its norm is far from the median": (lengths >= self.lower * typical)
                & (lengths <= self.upper * typical),
                "its signs are unlike the largest cluster's": clustered.to(updates.device),
            },
            clipping_factors(lengths, typical),
        )


def _largest_cluster(points: np.ndarray) -> np.ndarray:
    from sklearn.cluster import MeanShift, estimate_bandwidth

    # Sorted, so that the order of the devices cannot break a tie.
    ordered = points[np.lexsort(points.T)]
    bandwidth = estimate_bandwidth(ordered, quantile=0.5) if len(points) >= 4 else 1.0
    labels = MeanShift(bandwidth=max(bandwidth, 1e-6)).fit(ordered).predict(points)
    return labels == np.bincount(labels).argmax()
