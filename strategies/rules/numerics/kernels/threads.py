"""Run a compiled kernel over ranges of columns, on as many threads as PyTorch uses."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Result = TypeVar("Result")

_SEGMENT = 1 << 14


def segments(size: int, most: int = 1 << 30) -> list[tuple[int, int]]:
    """The ranges are the same on any machine, so sums do not depend on the thread count."""
    width = max(_SEGMENT, -(-size // most))
    return [(start, min(start + width, size)) for start in range(0, size, width)]


def in_threads(work: Callable[[int], Result], items: Sequence[object]) -> list[Result]:
    """`work(i)` for each position in `items`."""
    threads = min(torch.get_num_threads(), len(items))
    if threads <= 1:
        return [work(i) for i in range(len(items))]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, range(len(items))))
