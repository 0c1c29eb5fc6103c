"""FL-OA's audit (Zhang et al., arXiv 2608.01095): Algorithm 3 and Equations 4 to 6."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial

import torch
from torch import Tensor

from strategies.rules.base import Context, Decision, Needs, Rule, Verdict, require, require_matrix
from strategies.rules.layout import Layout
from strategies.rules.limits import NonNegative
from strategies.rules.numerics import kernels
from strategies.rules.numerics.arithmetic import dots, norm, ratio
from strategies.rules.numerics.kernels.importance import EPSILON, importance
from strategies.rules.updates import Updates

_REFUSAL = "its critical parameters do not point along the root update"
_BY_CHANCE = "its critical parameters point along the root update no more than noise does"


def importance_of(updates: Tensor) -> Tensor:
    """Equation 4: a parameter matters if it is large, and larger than other devices' value."""
    count, magnitude = len(updates), updates.abs()
    ordered = magnitude.sort(dim=0).values
    median = ordered[(count - 1) // 2] / 2 + ordered[count // 2] / 2
    return magnitude + (magnitude - median) / (median + EPSILON)


def critical_mask(importance: Tensor, kappa: float) -> Tensor:
    """Line 4: the ⌈κd⌉ most important, ties going to the lower index."""
    ranking = importance.argsort(dim=1, descending=True, stable=True)
    kept = ranking[:, : mask_size(importance.shape[1], kappa)]
    return torch.zeros_like(importance).scatter_(1, kept, 1.0)


def plain_audit(updates: Tensor, root_update: Tensor, kappa: float = 0.3) -> Verdict:
    """Algorithm 3 as the paper writes it. `audit` gives the same verdict faster."""
    mask = critical_mask(importance_of(updates), kappa)

    # Equations 5 and 6: trust is the positive part of the cosine with the whole root update.
    critical, root = (updates * mask).double(), root_update.double()
    trust = ratio(critical @ root, critical.norm(dim=1) * root.norm()).clamp(0, 1)

    # Line 10: every update is rescaled to the root update's length.
    return Verdict.of(trust, ratio(root.norm(), updates.double().norm(dim=1)), _REFUSAL)


def audit(updates: Tensor, root_update: Tensor, kappa: float = 0.3) -> Verdict:
    """Score finite `(n, d)` updates against the `(d,)` root update.

    >>> verdict = audit(torch.tensor([[6.0, 8.0], [-3.0, -4.0]]), torch.tensor([3.0, 4.0]), 1.0)
    >>> verdict.scores.tolist(), verdict.scales.tolist()
    ([1.0, 0.0], [0.5, 1.0])
    """
    require_matrix(updates)
    _check_kappa(kappa)
    return _verdict(partial(kernels.masked_sums, updates), updates.shape[1], root_update, kappa)


def _verdict(
    masked_sums: Callable[[Tensor, int], Tensor], size: int, root_update: Tensor, kappa: float
) -> Verdict:
    require(root_update.shape == (size,), f"the root update must have shape ({size},)")
    root_length = norm(root_update)
    require(bool(root_length.isfinite()), "the root update holds NaN or infinity")
    dot, critical_square, square = masked_sums(root_update, mask_size(size, kappa))
    require(bool(square.isfinite().all()), "an update holds NaN or infinity")
    trust = ratio(dot, critical_square.sqrt() * root_length).clamp(0, 1)
    return Verdict.of(trust, ratio(root_length, square.sqrt()), _REFUSAL)


def _sums_in_parts(updates: Updates, root_update: Tensor, keep: int) -> Tensor:
    """The medians by blocks of columns, and then one update after another."""
    count = len(updates)
    middle = (count - 1) // 2, count // 2
    medians = torch.cat([kernels.rank_means(own.abs(), *middle) for _, own in updates.blocks()])
    sums = []
    for row in map(updates.row, range(count)):
        critical = row * kernels.top_mask(importance(row, medians), keep)
        along = dots(critical[None], root_update)[0]
        sums.append(torch.stack([along, norm(critical).square(), norm(row).square()]))
    return torch.stack(sums, dim=1)


def mask_size(size: int, kappa: float) -> int:
    """⌈κd⌉ with κ as it was typed: in binary, 0.07 × 100 lies just above 7."""
    return math.ceil(Fraction(str(kappa)) * size)


def beyond_chance(verdict: Verdict, size: int, deviations: float) -> Verdict:
    """Refuse the scores that noise could have had. This is not in the paper.

    Noise of `size` values has a cosine with mean 0 and a standard deviation of about 1/√size.
    Equation 7 divides by the sum of the scores, so in a round in which no honest cosine is
    positive, such a score would get the whole step.

    >>> verdict = Verdict.of(torch.tensor([0.25, 0.02, 0.0]), refusal="opposed")
    >>> beyond_chance(verdict, 10_000, deviations=4).scores.tolist()
    [0.25, 0.0, 0.0]
    """
    by_chance = (verdict.scores > 0) & (verdict.scores <= deviations / math.sqrt(size))
    reasons = [
        _BY_CHANCE if refused else reason
        for refused, reason in zip(by_chance.tolist(), verdict.reasons, strict=True)
    ]
    return replace(verdict, scores=verdict.scores.masked_fill(by_chance, 0), reasons=reasons)


def _check_kappa(kappa: float) -> None:
    require(0 < kappa <= 1, f"kappa must be above 0 and at most 1, not {kappa}")


@dataclass
class FLOA(Rule):
    """Trust each update by the cosine of its critical parameters with the root update.

    Args:
        kappa: κ, the share of an update's coordinates that are critical.
        above_chance: A score counts only above this many standard deviations of the cosine of
            noise. With 0, every positive score counts, as in the paper. 4 keeps pure noise out,
            but not an update that is made to score higher.
    """

    kappa: float = 0.3
    above_chance: NonNegative = field(default=0.0, kw_only=True)

    needs_root = True
    trainer = "fl-oa"
    declared = Needs(reads_in_parts=True)

    def __post_init__(self) -> None:
        _check_kappa(self.kappa)
        super().__post_init__()

    def check_layout(self, layout: Layout) -> None:
        limit = math.sqrt(layout.size)
        require(
            self.above_chance < limit,
            f"above-chance must be below {limit:.3g} for a model of {layout.size} weights, "
            "or no update could pass",
        )

    def weigh(self, updates: Updates, context: Context) -> Decision:
        root, size = context.require_root().update(), updates.shape[1]
        if updates.is_on_disk:
            verdict = _verdict(partial(_sums_in_parts, updates), size, root, self.kappa)
        else:
            verdict = audit(updates.matrix(), root, self.kappa)
        return beyond_chance(verdict, size, self.above_chance), None
