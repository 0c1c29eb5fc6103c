"""FL-OA's masked sums on the CPU, in two passes that build no importance matrix and no mask.

A sample brackets each update's threshold. The first pass takes the medians, counts the
importances above the bracket and keeps the few inside it, among which the exact threshold is
selected. The second pass sums. Ties are counted, not stored: most of an update can be tied.
"""

import math

import numpy as np
import torch
from torch import Tensor

from strategies.rules.numerics.kernels import compiled
from strategies.rules.numerics.kernels.importance import importance
from strategies.rules.numerics.kernels.network import selection_network
from strategies.rules.numerics.kernels.threads import in_threads, segments

_LARGEST_SAMPLE = 1 << 15
_MARGIN = 4.0  # standard deviations; a miss costs only time


def masked_sums(updates: Tensor, root_update: Tensor, keep: int) -> Tensor:
    """`kernels.masked_sums`, for float32 updates on the CPU."""
    values, root = updates.contiguous().numpy(), root_update.contiguous().numpy()
    count, size = values.shape
    network = selection_network(count, (count - 1) // 2, count // 2)
    lows, highs = _brackets(values, keep, network)
    medians = np.empty(size, np.float32)
    ranges = segments(size)

    def first_pass(i: int) -> tuple[np.ndarray, np.ndarray]:
        compiled.median_magnitudes(values, *ranges[i], network, medians)
        return compiled.survey(values, *ranges[i], medians, lows, highs)

    surveys = in_threads(first_pass, ranges)
    tallies = np.stack([tally for tally, _ in surveys])
    ends = tallies[:, :, 2].cumsum(axis=1)
    starts = ends - tallies[:, :, 2]

    thresholds = np.empty(count, np.float32)
    ties, ties_kept = np.empty((2, len(ranges), count), np.int64)
    for k in range(count):
        bounds = zip(surveys, starts[:, k].tolist(), ends[:, k].tolist(), strict=True)
        inside = np.concatenate([found[start:end] for (_, found), start, end in bounds])
        choice = _select_in_bracket(tallies[:, k], inside, lows[k], highs[k], keep)
        if choice is None:
            with np.errstate(all="ignore"):
                everything = importance(values[k], medians)
            choice = _select(everything, np.array([stop for _, stop in ranges]), keep)
        thresholds[k], ties[:, k], wanted = choice
        ties_kept[:, k] = np.diff(np.minimum(ties[:, k].cumsum(), wanted), prepend=0)

    def second_pass(i: int) -> np.ndarray:
        return compiled.sum_critical(
            values, *ranges[i], medians, root, thresholds, ties[i], ties_kept[i]
        )

    return torch.from_numpy(np.sum(in_threads(second_pass, ranges), axis=0).T)


def _brackets(values: np.ndarray, keep: int, network: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    size = values.shape[1]
    taken = min(_LARGEST_SAMPLE, max(size // 32, 1))
    # Unseeded, so that no device can aim at the sample. The result does not depend on it.
    sample = values.take(np.sort(np.random.default_rng().integers(size, size=taken)), axis=1)
    medians = np.empty(taken, np.float32)
    compiled.median_magnitudes(sample, 0, taken, network, medians)
    with np.errstate(all="ignore"):
        ordered = np.sort(importance(sample, medians), axis=1)
    share = keep / size
    centre, margin = (1 - share) * taken, _MARGIN * math.sqrt(taken * share * (1 - share)) + 1
    ordered = np.pad(ordered, ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
    low, high = max(0, int(centre - margin)), min(taken + 1, math.ceil(centre + margin))
    return ordered[:, low].copy(), ordered[:, high].copy()


Choice = tuple[float, np.ndarray, int]
"""The threshold, the values tied with it in each segment, and how many of those to keep."""


def _select_in_bracket(
    tallies: np.ndarray, inside: np.ndarray, low: float, high: float, keep: int
) -> Choice | None:
    above, through_top, through_inside, through_bottom = tallies.sum(axis=0).cumsum().tolist()
    if not above < keep <= through_bottom:
        return None
    if keep <= through_top:
        return high, tallies[:, 1], keep - above
    if keep <= through_inside:
        return _select(inside, tallies[:, 2].cumsum(), keep - through_top)
    return low, tallies[:, 3], keep - through_inside


def _select(values: np.ndarray, segment_ends: np.ndarray, keep: int) -> Choice:
    threshold = np.partition(values, -keep)[-keep]
    ties = np.diff(np.searchsorted(np.flatnonzero(values == threshold), segment_ends), prepend=0)
    return threshold, ties, keep - int(np.count_nonzero(values > threshold))
