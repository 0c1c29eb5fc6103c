"""FLAME (Nguyen et al., 2022)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.rules.base import Context, Outcome, Rule, Verdict
from strategies.rules.limits import NonNegative
from strategies.rules.numerics.arithmetic import clipping_factors, median, norms
from strategies.rules.numerics.geometry import pairwise_cosines
from strategies.rules.numerics.kernels.tensor import gram


@dataclass
class FLAME(Rule):
    """Keep the majority cluster of models by cosine, clip to the median norm, and add noise.

    Args:
        noise: The noise's standard deviation, as a share of the median norm.
    """

    noise: NonNegative = 0.001

    def aggregate(self, updates: Tensor, context: Context) -> Outcome:
        origin = None if context.weights is None else -context.weights
        kept = majority_cluster(1 - pairwise_cosines(gram(updates, origin=origin)))
        lengths = norms(updates)
        bound = median(lengths)  # of all updates, the refused ones too
        verdict = Verdict.of(kept, clipping_factors(lengths, bound), "outside the majority cluster")
        verdict = context.sized(verdict)
        noise = torch.randn(updates.shape[1], generator=context.generator).to(updates)
        return Outcome(verdict.combine(updates) + float(self.noise * bound) * noise, verdict)


def majority_cluster(distances: Tensor) -> Tensor:
    """The first majority that single linkage forms.

    That is what HDBSCAN finds with min_cluster_size = n // 2 + 1 and min_samples = 1.
    """
    # linked[i, j] becomes the longest hop on the best path from i to j.
    linked = distances.clone().fill_diagonal_(0)
    for k in range(len(linked)):
        linked = torch.minimum(linked, torch.maximum(linked[:, k, None], linked[k]))
    reach = linked.sort(dim=1).values[:, len(linked) // 2]
    return reach == reach.min()
