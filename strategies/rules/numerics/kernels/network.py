"""Sorting networks: fixed lists of compare-exchanges, which run on many columns at once."""

from collections.abc import Iterator
from functools import cache

import numpy as np


@cache
def selection_network(count: int, first: int, last: int) -> np.ndarray:
    """Pairs of rows that bring ranks `first` to `last` of `count` values into place.

    Batcher's odd-even merge sort, less the pairs that cannot affect those ranks.
    """
    needed, pairs = set(range(first, last + 1)), []
    for pair in reversed(list(_sort(list(range(count))))):
        if needed.intersection(pair):
            needed.update(pair)
            pairs.append(pair)
    return np.array(pairs[::-1], dtype=np.int32).reshape(-1, 2)


def _sort(rows: list[int]) -> Iterator[tuple[int, int]]:
    # Depth first, so that a sub-problem's rows stay in the cache.
    if len(rows) > 1:
        left, right = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        yield from _sort(left)
        yield from _sort(right)
        yield from _merge(left, right)


def _merge(left: list[int], right: list[int]) -> Iterator[tuple[int, int]]:
    if len(left) == len(right) == 1:
        yield left[0], right[0]
    elif left and right:
        yield from _merge(left[::2], right[::2])
        yield from _merge(left[1::2], right[1::2])
        evens, odds = left[::2] + right[::2], left[1::2] + right[1::2]
        for a, b in zip(odds, evens[1:], strict=False):
            yield min(a, b), max(a, b)
