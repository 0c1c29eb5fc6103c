"""No singling out: whole-number weights under which enough devices carry the step."""

from collections.abc import Sequence

import numpy as np

from strategies.rules import CannotAggregateError
from strategies.rules.base import require

FEWEST = 3
MOST_DEVICES = 1 << 12
"""In a round. Beyond it the weights would be too coarse."""

_TOTAL = 1 << 14  # so that a weighted sum of shares does not wrap around


def require_fewest(fewest: int) -> None:
    """Raise `ValueError` unless a party may ask for so many contributors."""
    require(
        FEWEST <= fewest <= MOST_DEVICES,
        f"fewest_contributors must be from {FEWEST} to {MOST_DEVICES:,}",
    )


def largest_part(fewest: int | np.ndarray) -> float | np.ndarray:
    """The largest share of a step that one device may have.

    Below it, any `fewest` − 1 devices leave the others a real part.
    """
    return 1 / (fewest - 0.75)


def require_contributors(weights: Sequence[int], fewest: int) -> None:
    """Raise `CannotAggregateError` unless `fewest` devices carry the step, none too much of it."""
    if np.count_nonzero(weights) < fewest:
        raise CannotAggregateError(
            f"too few devices would carry the step, and a private one needs {fewest}"
        )
    if max(weights) > largest_part(fewest) * sum(weights):
        raise CannotAggregateError(
            f"one device would carry {max(weights) / sum(weights):.0%} of the step, "
            f"and may have {largest_part(fewest):.0%} of a private one"
        )


def are_whole_weights(weights: object, count: int) -> bool:
    """Whether an auditor sent `count` whole weights, under which no sum of shares wraps around."""
    return (
        isinstance(weights, list)
        and len(weights) == count
        and all(type(weight) is int and weight >= 0 for weight in weights)
        and sum(weights) <= _TOTAL + count
    )


def whole_weights(wanted: np.ndarray, demands: np.ndarray) -> tuple[np.ndarray, float]:
    """Weights and their unit, for the lengths that the rule wants each update to have in the step.

    A part that is too large is cut, and one that would round to 0 gets one unit. So no device's
    claim, of a length or of contributors, takes another out of the step. Nor does it make the
    others' weights more uneven than the rule wants, beyond a factor of 2 from rounding.

    Args:
        demands: How many contributors each device wants. With fewer, its weight is 0.
    """
    parts, wanted = np.asarray(largest_part(demands)), wanted.copy()
    while (unmet := (wanted > 0) & (demands > np.count_nonzero(wanted))).any():
        wanted[unmet] = 0
    if not wanted.any():
        return np.zeros(len(wanted), np.int64), 0.0
    total = _total_after_cutting(wanted, parts)
    weights = np.rint(np.minimum(wanted / total, parts) * _TOTAL).astype(np.int64)
    weights = np.maximum(weights, wanted > 0)
    while (weights > (most := (parts * weights.sum()).astype(np.int64))).any():
        weights = np.minimum(weights, most)
    return weights, total / _TOTAL


def _total_after_cutting(wanted: np.ndarray, parts: np.ndarray) -> float:
    """The largest T at which the sum of min(wanted, part × T) is T."""
    cut, total = np.zeros(len(wanted), bool), wanted.sum()
    while (over := ~cut & (wanted > parts * total)).any():
        cut |= over
        total = wanted[~cut].sum() / (1 - parts[cut].sum())
    return float(total)
