"""FL-OA's audit (Zhang et al., arXiv 2608.01095): Algorithm 3 and Equations 4 to 6."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import torch
from torch import Tensor

from strategies.rules.base import Context, Decision, Needs, Rule, Verdict, require, require_matrix
from strategies.rules.numerics import kernels
from strategies.rules.numerics.arithmetic import dots, norm, ratio
from strategies.rules.numerics.kernels.importance import EPSILON, importance
from strategies.rules.updates import Updates

_REFUSAL = "its critical parameters do not point along the root update"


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


def _check_kappa(kappa: float) -> None:
    require(0 < kappa <= 1, f"kappa must be above 0 and at most 1, not {kappa}")


@dataclass
class FLOA(Rule):
    """Trust each update by the cosine of its critical parameters with the root update.

    Args:
        kappa: κ, the share of an update's coordinates that are critical.
    """

    kappa: float = 0.3

    needs_root = True
    trainer = "fl-oa"
    declared = Needs(reads_in_parts=True)

    def __post_init__(self) -> None:
        _check_kappa(self.kappa)

    def weigh(self, updates: Updates, context: Context) -> Decision:
        root = context.require_root().update()
        if not updates.is_on_disk:
            return audit(updates.matrix(), root, self.kappa), None
        return _verdict(partial(_sums_in_parts, updates), updates.shape[1], root, self.kappa), None
