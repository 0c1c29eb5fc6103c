"""The median and the trimmed mean of each coordinate (Yin et al., 2018)."""

from dataclasses import dataclass

from torch import Tensor

from strategies.rules.base import Context, Outcome, Rule, Tolerant, Verdict
from strategies.rules.numerics import kernels

_SAMPLED_COORDINATES = 2048
NEVER_USED = "none of its sampled coordinates was used"


def sampled_columns(updates: Tensor) -> Tensor:
    return updates[:, :: -(-updates.shape[1] // _SAMPLED_COORDINATES)]


def mean_of_ranks(updates: Tensor, trimmed: int) -> Outcome:
    """Drop each coordinate's `trimmed` smallest and largest values, and average the rest.

    A device's score is its share of the values kept, in an evenly spaced sample of coordinates.
    """
    first, last = trimmed, len(updates) - 1 - trimmed
    sample = sampled_columns(updates)
    ordered = sample.sort(dim=0).values
    kept = ((sample >= ordered[first]) & (sample <= ordered[last])).double()
    shares = (kept / kept.sum(dim=0).clamp(min=1)).mean(dim=1)
    return Outcome(kernels.rank_means(updates, first, last), Verdict.of(shares, refusal=NEVER_USED))


class Median(Rule):
    """Each coordinate's median."""

    def aggregate(self, updates: Tensor, context: Context) -> Outcome:
        return mean_of_ranks(updates, (len(updates) - 1) // 2)


@dataclass
class TrimmedMean(Tolerant):
    """Each coordinate's mean, less its f smallest and f largest values."""

    def fewest_updates(self) -> tuple[int, str]:
        return 2 * self.f + 1, "2f + 1"

    def aggregate(self, updates: Tensor, context: Context) -> Outcome:
        return mean_of_ranks(updates, self.f)
