"""Sums over updates that neither overflow nor copy the whole `(n, d)` tensor."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

_CPU_BLOCK = 1 << 17
_GPU_BLOCK = 1 << 24
_SAFE_IN_FLOAT32 = 1e30


def column_blocks(updates: Tensor) -> Iterator[slice]:
    """Column ranges small enough for a float64 copy to stay in the cache."""
    count, size = updates.shape
    width = max(256, (_GPU_BLOCK if updates.is_cuda else _CPU_BLOCK) // max(count, 1))
    return (slice(start, start + width) for start in range(0, size, width))


def norms(updates: Tensor) -> Tensor:
    """Each row's Euclidean norm, in float64."""
    squares = updates.new_zeros(len(updates), dtype=torch.float64)
    for block in column_blocks(updates):
        squares += torch.linalg.vector_norm(updates[:, block].double(), dim=1).square()
    return squares.sqrt()


def norm(vector: Tensor) -> Tensor:
    """A vector's Euclidean norm, in float64."""
    return norms(vector[None])[0]


def dots(updates: Tensor, vector: Tensor) -> Tensor:
    """Each row's inner product with `vector`, or with each column of a matrix, in float64."""
    total = updates.new_zeros((len(updates), *vector.shape[1:]), dtype=torch.float64)
    for block in column_blocks(updates):
        total += updates[:, block].double() @ vector[block].double()
    return total


def ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """The quotient, and 0 where the denominator is 0."""
    return torch.where(denominator > 0, numerator / denominator, 0.0)


def cosines(updates: Tensor, vector: Tensor) -> Tensor:
    """Each row's cosine with `vector`; 0 if either is zero."""
    return ratio(dots(updates, vector), norms(updates) * norm(vector))


def weighted_sum(
    coefficients: Tensor, updates: Tensor | Sequence[Tensor] | Callable[[int], Tensor]
) -> Tensor:
    """Σ coefficients[k] · updates[k], in the updates' type. They may be fetched one by one."""
    used = [(k, value) for k, value in enumerate(coefficients.tolist()) if value != 0]
    # A tiny update gets a huge scale, which float32 may be unable to hold.
    ordinary = all(1 / _SAFE_IN_FLOAT32 < abs(value) < _SAFE_IN_FLOAT32 for _, value in used)
    if ordinary and isinstance(updates, Tensor):
        return coefficients.to(updates) @ updates
    row = updates if callable(updates) else updates.__getitem__
    first = row(0)
    total = torch.zeros_like(first, dtype=None if ordinary else torch.float64)
    for k, value in used:
        total.add_(row(k), alpha=value)
    return total.to(first.dtype)


def median(values: Tensor) -> Tensor:
    """Along the first axis; the mean of the middle two for an even count."""
    ordered = values.sort(dim=0).values
    return ordered[(len(values) - 1) // 2] / 2 + ordered[len(values) // 2] / 2


def clipping_factors(lengths: Tensor, bound: Tensor | float) -> Tensor:
    """What brings each length down to `bound`; 1 where it is within it."""
    return torch.where(lengths > bound, bound / lengths, 1.0)


def near_median(values: Tensor, deviations: float) -> Tensor:
    """Which values lie within so many population standard deviations of their median."""
    return (values - median(values)).abs() <= deviations * values.std(correction=0) * (1 + 1e-9)


def indicator(chosen: Tensor | Sequence[int], like: Tensor) -> Tensor:
    """1 for each chosen row of `like`, and 0 for the others."""
    marks = like.new_zeros(len(like), dtype=torch.float64)
    marks[chosen] = 1
    return marks
