"""The linear maps that the server applies to shares, and the auditor to masks, modulo 2³².

The sum of their results is that of the updates.
"""

from collections.abc import Callable, Iterator, Sequence
from threading import Lock

import numpy as np
import torch

from strategies.private.keystream import Keystream
from strategies.rules.numerics.kernels import CAN_COMPILE
from strategies.rules.numerics.kernels.threads import in_threads

SKETCHES, BUCKETS = 8, 32
SKETCH_SIZE = SKETCHES * BUCKETS

_PLACES = 2 * BUCKETS  # a bucket, and a sign
_BLOCK = 1 << 15
_COMPILE_FROM = 1 << 19

Read = Callable[[int, slice], np.ndarray]
"""Some columns of one row, as uint32. Each row's are asked for in order, by one thread."""


def measure(read: Read, shape: tuple[int, int], directions: np.ndarray, seed: bytes) -> np.ndarray:
    """For each row its count sketches, and then its products with the int16 `directions`."""
    count, size = shape
    add = _add
    if CAN_COMPILE and count * size >= _COMPILE_FROM:
        from strategies.private.compiled import add
    # One table serves two sketches, which halves the additions.
    tables = np.zeros((count, SKETCHES // 2, _PLACES**2), np.uint32)
    products = np.zeros((count, len(directions)), np.uint32)

    def add_rows(rows: Sequence[int]) -> None:
        draws = Keystream(seed)
        for block in _blocks(size):
            places = draws.words(SKETCHES // 2 * (block.stop - block.start), "<u2")
            places &= _PLACES**2 - 1
            own = places.reshape(SKETCHES // 2, -1), np.ascontiguousarray(directions[:, block])
            for row in rows:
                add(read(row, block), *own, tables[row], products[row])

    _share_out(add_rows, range(count))
    pairs = tables.reshape(count, SKETCHES // 2, _PLACES, _PLACES)
    sums = np.concatenate([pairs.sum(axis, np.uint32) for axis in (2, 3)], axis=1)
    sketches = (sums[..., :BUCKETS] - sums[..., BUCKETS:]).reshape(count, SKETCH_SIZE)
    return np.concatenate([sketches, products], axis=1).view(np.int32)


def _add(
    values: np.ndarray,
    places: np.ndarray,
    directions: np.ndarray,
    tables: np.ndarray,
    products: np.ndarray,
) -> None:
    for table, own in zip(tables, places, strict=True):
        np.add.at(table, own, values)
    products += np.einsum("kj,j->k", directions.astype(np.uint32), values)


def weighted_total(read: Read, size: int, weights: Sequence[int]) -> np.ndarray:
    """The sum of the rows times their whole weights, modulo 2³², as int32."""
    total, lock = np.zeros(size, np.uint32), Lock()

    def add_rows(rows: Sequence[int]) -> None:
        for block in _blocks(size):
            part = np.zeros_like(total[block])
            for row in rows:
                part += read(row, block) * np.uint32(weights[row])
            with lock:
                total[block] += part

    _share_out(add_rows, np.flatnonzero(weights).tolist())
    return total.view(np.int32)


def _share_out(work: Callable[[Sequence[int]], None], rows: Sequence[int]) -> None:
    """Among threads. Sums of whole numbers are the same in any order."""
    threads = max(1, min(torch.get_num_threads(), len(rows)))
    in_threads(lambda i: work(rows[i::threads]), range(threads))


def _blocks(size: int) -> Iterator[slice]:
    return (slice(start, min(start + _BLOCK, size)) for start in range(0, size, _BLOCK))
