"""Kernels in PyTorch operations, for CUDA and for small inputs. They never wait for the GPU."""

import torch
from torch import Tensor

from strategies.rules.numerics.arithmetic import column_blocks, median
from strategies.rules.numerics.kernels.importance import importance

_VALUES_AT_ONCE = 1 << 20


def masked_sums(updates: Tensor, root_update: Tensor, keep: int) -> Tensor:
    """`kernels.masked_sums`, on any device."""
    medians = updates.new_empty(size := updates.shape[1])
    for block in column_blocks(updates):
        medians[block] = median(updates[:, block].abs())
    root = root_update.double()
    sums = []
    for rows in updates.split(max(1, _VALUES_AT_ONCE // size)):
        mask = top_mask(importance(rows, medians), keep)
        values = rows.double()
        square = torch.linalg.vector_norm(values, dim=1).square()
        values = values * mask
        critical_square = torch.linalg.vector_norm(values, dim=1).square()
        sums.append(torch.stack([values @ root, critical_square, square]))
    return torch.cat(sums, dim=1)


def top_mask(values: Tensor, keep: int) -> Tensor:
    """True at each row's `keep` largest values, ties going to the lower index."""
    threshold = values.topk(keep, sorted=False).values.amin(dim=-1, keepdim=True)
    above, tied = values > threshold, values == threshold
    return above | (tied & (tied.cumsum(-1) <= keep - above.sum(dim=-1, keepdim=True)))


def rank_means(updates: Tensor, first: int, last: int) -> Tensor:
    """`kernels.rank_means`, on any device."""
    means = torch.empty_like(updates[0])
    for block in column_blocks(updates):
        means[block] = updates[:, block].sort(dim=0).values[first : last + 1].double().mean(dim=0)
    return means


def gram(updates: Tensor, rows: Tensor | None = None, origin: Tensor | None = None) -> Tensor:
    """Inner products of all rows, or of some `rows`, as seen from `origin`."""
    count = len(updates if rows is None else rows)
    total = updates.new_zeros(count, count, dtype=torch.float64)
    for block in column_blocks(updates):
        part = (updates[:, block] if rows is None else updates[rows, block]).double()
        if origin is not None:
            part = part - origin[block]
        total.addmm_(part, part.T)
    return (total + total.T) / 2
