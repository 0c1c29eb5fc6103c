"""The median and the trimmed mean of each coordinate (Yin et al., 2018), and their kin."""

from dataclasses import dataclass

import torch

from strategies.rules.base import Context, Decision, Needs, NeedsMajority, Rule, Verdict
from strategies.rules.numerics import kernels
from strategies.rules.numerics.arithmetic import column_blocks
from strategies.rules.updates import Updates

_SAMPLED_COORDINATES = 2048
NEVER_USED = "none of its sampled coordinates was used"


def mean_of_ranks(updates: Updates, trimmed: int) -> Decision:
    """Drop each coordinate's `trimmed` smallest and largest values, and average the rest.

    A device's score is its share of the values kept, in an evenly spaced sample of coordinates.
    """
    first, last = trimmed, len(updates) - 1 - trimmed
    means, samples, stride = [], [], -(-updates.shape[1] // _SAMPLED_COORDINATES)
    for start, block in updates.blocks():
        means.append(kernels.rank_means(block, first, last))
        samples.append(block[:, -start % stride :: stride].clone())
    sample = torch.cat(samples, dim=1)
    ordered = sample.sort(dim=0).values
    kept = ((sample >= ordered[first]) & (sample <= ordered[last])).double()
    shares = (kept / kept.sum(dim=0).clamp(min=1)).mean(dim=1)
    return Verdict.of(shares, refusal=NEVER_USED), torch.cat(means) if means[1:] else means[0]


class Median(Rule):
    """Each coordinate's median."""

    declared = Needs(reads_in_parts=True)

    def weigh(self, updates: Updates, context: Context) -> Decision:
        return mean_of_ranks(updates, (len(updates) - 1) // 2)


@dataclass
class TrimmedMean(NeedsMajority):
    """Each coordinate's mean, less its f smallest and f largest values."""

    declared = Needs(reads_in_parts=True)

    def weigh(self, updates: Updates, context: Context) -> Decision:
        return mean_of_ranks(updates, self.f)


@dataclass
class MeaMed(NeedsMajority):
    """Each coordinate's mean of the n − f values nearest to its median (Xie et al., 2018)."""

    declared = Needs(reads_in_parts=True)

    def weigh(self, updates: Updates, context: Context) -> Decision:
        count, means = len(updates), []
        used = torch.zeros(count, dtype=torch.float64)
        for _, block in updates.blocks():
            for part in (block[:, own] for own in column_blocks(block)):
                values = part.double()
                middle = values.sort(dim=0).values[[(count - 1) // 2, count // 2]].mean(dim=0)
                nearest = (values - middle).abs().argsort(dim=0, stable=True)[: count - self.f]
                means.append(values.gather(0, nearest).mean(dim=0).to(part))
                used += torch.bincount(nearest.flatten(), minlength=count).cpu()
        shares = (used / used.sum()).to(means[0].device)
        return Verdict.of(shares, refusal="none of its values was used"), torch.cat(means)
