"""Everything that numba compiles.

It is one file because numba's cache notices changes only to a function's own file.
The functions release the GIL, and the callers run them on ranges of columns in threads.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from strategies.rules.numerics.kernels.importance import EPSILON

LANES = 64
"""Columns that are sorted at once, one in each SIMD lane."""

_EPSILON = np.float32(EPSILON)
_HALF = np.float32(0.5)
_CHUNK = 1024
_GRAM_WIDTH = 224  # twenty rows of it stay in the first-level cache

# Importance must round exactly as PyTorch's does, or ties would fall differently.
_exact = njit(nogil=True, cache=True, error_model="numpy")
_summing = njit(nogil=True, cache=True, error_model="numpy", fastmath={"reassoc", "contract"})


@intrinsic
def _compare_exchange(typing: Any, block: Any, first: Any, second: Any) -> Any:
    """Put the lane-wise minimum of two rows of `block` in the first, the maximum in the second.

    Written as vector instructions, since LLVM cannot tell that the two rows do not overlap.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        rows = builder.bitcast(data, ir.VectorType(ir.FloatType(), LANES).as_pointer())
        low, high = (builder.gep(rows, [index]) for index in arguments[1:])
        a, b = builder.load(low, align=4), builder.load(high, align=4)
        builder.store(builder.select(builder.fcmp_ordered("<", a, b), a, b), low, align=4)
        builder.store(builder.select(builder.fcmp_ordered(">", a, b), a, b), high, align=4)
        return context.get_dummy_value()

    return types.void(block, first, second), generate


@_exact
def _new_blocks(count: int) -> np.ndarray:
    """Scratch for one chunk of columns, aligned so that no vector straddles a cache line."""
    raw = np.zeros(count * _CHUNK + 16, np.float32)
    skip = (-np.int64(raw.ctypes.data) % 64) // 4
    return raw[skip : skip + count * _CHUNK].reshape(_CHUNK // LANES, count, LANES)


@_exact
def _sort_chunk(
    updates: np.ndarray,
    start: int,
    stop: int,
    absolute: bool,
    network: np.ndarray,
    blocks: np.ndarray,
) -> None:
    for k in range(len(updates)):
        for first in range(start, stop, LANES):
            source = updates[k, first : min(first + LANES, stop)]
            target = blocks[(first - start) // LANES, k]
            for j in range(len(source)):
                target[j] = abs(source[j]) if absolute else source[j]
    for block in blocks:
        for pair in range(len(network)):
            # numba supplies the first argument itself.
            _compare_exchange(block, network[pair, 0], network[pair, 1])  # type: ignore[call-arg]


@_exact
def median_magnitudes(
    updates: np.ndarray, start: int, stop: int, network: np.ndarray, medians: np.ndarray
) -> None:
    """Write the median magnitude of each column from `start` to `stop` into `medians`."""
    count = len(updates)
    blocks = _new_blocks(count)
    for chunk in range(start, stop, _CHUNK):
        end = min(chunk + _CHUNK, stop)
        _sort_chunk(updates, chunk, end, True, network, blocks)
        for first in range(chunk, end, LANES):
            block = blocks[(first - chunk) // LANES]
            low, high = block[(count - 1) // 2], block[count // 2]
            target = medians[first : min(first + LANES, end)]
            for j in range(len(target)):
                target[j] = low[j] * _HALF + high[j] * _HALF


@_exact
def _importance(values: np.ndarray, medians: np.ndarray, out: np.ndarray) -> None:
    for j in range(len(values)):
        magnitude = abs(values[j])
        out[j] = magnitude + (magnitude - medians[j]) / (medians[j] + _EPSILON)


@_exact
def survey(
    updates: np.ndarray,
    start: int,
    stop: int,
    medians: np.ndarray,
    lows: np.ndarray,
    highs: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Place these columns' importances relative to each update's bracket.

    Returns, for each update, how many lie above, at the top of, inside and at the bottom of
    the bracket; and those inside, one update after the other.
    """
    count, width = len(updates), stop - start
    tallies = np.zeros((count, 4), np.int64)
    inside = np.empty(count * width + 8, np.float32)
    scratch = np.empty(width + 8, np.float32)
    flags = np.zeros((width + 7) // 8 * 8, np.uint8)
    words = flags.view(np.uint64)
    busy = np.empty(len(words) + 1, np.uint32)
    found = np.uint64(0)
    for k in range(count):
        _importance(updates[k, start:stop], medians[start:stop], scratch)
        low, high = lows[k], highs[k]
        above = top = bottom = np.int32(0)
        for j in range(width):
            value = scratch[j]
            above = np.int32(above + (value > high))
            top = np.int32(top + (value == high))
            bottom = np.int32(bottom + (value == low))
            flags[j] = (value > low) & (value < high)
        # Few flags are set, so look at eight at a time, and avoid unpredictable branches.
        busy_count = np.uint64(0)
        for word in range(len(words)):
            busy[busy_count] = word
            busy_count += np.uint64(words[word] != 0)
        before = found
        for word in busy[:busy_count]:
            for offset in range(8):
                at = np.uint64(8 * word + offset)
                inside[found] = scratch[at]
                found += np.uint64(flags[at])
        tallies[k, 0], tallies[k, 1] = above, top
        tallies[k, 2], tallies[k, 3] = found - before, bottom if low < high else 0
    return tallies, inside[:found].copy()


@_summing
def _add_sums(
    values: np.ndarray, importances: np.ndarray, root: np.ndarray, least: float, sums: np.ndarray
) -> None:
    dot = critical_square = square = 0.0
    for j in range(len(values)):
        value = np.float64(values[j])
        critical = value if importances[j] >= least else 0.0
        dot += critical * np.float64(root[j])
        critical_square += critical * critical
        square += value * value
    sums[0] += dot
    sums[1] += critical_square
    sums[2] += square


@_exact
def sum_critical(
    updates: np.ndarray,
    start: int,
    stop: int,
    medians: np.ndarray,
    root: np.ndarray,
    thresholds: np.ndarray,
    ties: np.ndarray,
    ties_kept: np.ndarray,
) -> np.ndarray:
    """Sum over the columns above each threshold, and the first `ties_kept` of the `ties` at it."""
    sums = np.zeros((len(updates), 3))
    scratch = np.empty(stop - start, np.float32)
    for k in range(len(updates)):
        values, least = updates[k, start:stop], thresholds[k]
        _importance(values, medians[start:stop], scratch)
        if ties_kept[k] == 0 and least < np.inf:
            least = np.nextafter(least, np.float32(np.inf))
        elif ties_kept[k] < ties[k]:
            seen = 0
            for j in range(len(scratch)):
                if scratch[j] == least:
                    seen += 1
                    if seen > ties_kept[k]:
                        scratch[j] = -np.inf
        _add_sums(values, scratch, root[start:stop], least, sums[k])
    return sums


@_exact
def rank_means(
    updates: np.ndarray,
    start: int,
    stop: int,
    network: np.ndarray,
    lowest: int,
    highest: int,
    means: np.ndarray,
) -> None:
    """Write each column's mean of the ranks from `first` to `last` into `means`."""
    blocks, totals = _new_blocks(len(updates)), np.empty(LANES)
    for chunk in range(start, stop, _CHUNK):
        end = min(chunk + _CHUNK, stop)
        _sort_chunk(updates, chunk, end, False, network, blocks)
        for first in range(chunk, end, LANES):
            totals[:] = 0
            for row in blocks[(first - chunk) // LANES, lowest : highest + 1]:
                for j in range(LANES):
                    totals[j] += row[j]
            target = means[first : min(first + LANES, end)]
            for j in range(len(target)):
                target[j] = totals[j] / (highest + 1 - lowest)


@_summing
def gram(updates: np.ndarray, start: int, stop: int) -> np.ndarray:
    """The lower triangle of the rows' inner products, in float64."""
    count = len(updates)
    padded = (count + 3) // 4 * 4
    products, wide = np.zeros((padded, padded)), np.zeros((padded, _GRAM_WIDTH))
    for first in range(start, stop, _GRAM_WIDTH):
        for k in range(count):
            source, target = updates[k, first : min(first + _GRAM_WIDTH, stop)], wide[k]
            for j in range(len(source)):
                target[j] = source[j]
            target[len(source) :] = 0
        # Two rows against four, so that each value loaded is used several times.
        for i in range(0, padded, 2):
            for k in range(0, i + 1, 4):
                a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = 0.0
                for j in range(_GRAM_WIDTH):
                    a, b = wide[i, j], wide[i + 1, j]
                    c0, c1, c2, c3 = wide[k, j], wide[k + 1, j], wide[k + 2, j], wide[k + 3, j]
                    a0, a1, a2, a3 = a0 + a * c0, a1 + a * c1, a2 + a * c2, a3 + a * c3
                    b0, b1, b2, b3 = b0 + b * c0, b1 + b * c1, b2 + b * c2, b3 + b * c3
                for offset, (above, below) in enumerate(((a0, b0), (a1, b1), (a2, b2), (a3, b3))):
                    products[i, k + offset] += above
                    products[i + 1, k + offset] += below
    return products[:count, :count]
