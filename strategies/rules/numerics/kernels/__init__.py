"""Fast versions of the costly steps: compiled for the CPU, and in tensor operations for CUDA."""

from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from strategies.rules.numerics.kernels import tensor
from strategies.rules.numerics.kernels.network import selection_network
from strategies.rules.numerics.kernels.threads import in_threads, segments

CAN_COMPILE = find_spec("numba") is not None
"""A node's small install has no compiler."""
COMPILE_FROM = 1 << 17
"""Below this many values, loading numba would cost a run more than it saves."""


def _worth_compiling(updates: Tensor) -> bool:
    suits = updates.is_cpu and updates.dtype == torch.float32 and updates.numel() >= COMPILE_FROM
    return suits and CAN_COMPILE


def masked_sums(updates: Tensor, root_update: Tensor, keep: int) -> Tensor:
    """For each update u and the mask M of its `keep` most important coordinates:

    ⟨u ⊙ M, root update⟩, ‖u ⊙ M‖² and ‖u‖², as a `(3, n)` float64 tensor.
    """
    updates, root_update = updates.detach(), root_update.detach()
    if _worth_compiling(updates) and root_update.dtype == torch.float32:
        from strategies.rules.numerics.kernels import audit

        return audit.masked_sums(updates, root_update, keep)
    return tensor.masked_sums(updates, root_update, keep)


def top_mask(values: Tensor, keep: int) -> Tensor:
    """True at the `keep` largest of `(d,)` values, ties going to the lower index."""
    if not values.is_cpu:
        return tensor.top_mask(values, keep)
    own = values.numpy()  # NumPy selects in a fraction of PyTorch's time and memory
    threshold = np.partition(own, -keep)[-keep]
    mask = own > threshold
    mask[np.flatnonzero(own == threshold)[: keep - np.count_nonzero(mask)]] = True
    return torch.from_numpy(mask)


def rank_means(updates: Tensor, first: int, last: int) -> Tensor:
    """Each column's mean of its sorted values from rank `first` to rank `last`, counted from 0."""
    if not _worth_compiling(updates):
        return tensor.rank_means(updates, first, last)
    from strategies.rules.numerics.kernels import compiled

    values = updates.detach().contiguous().numpy()
    network, ranges = selection_network(len(values), first, last), segments(values.shape[1])
    means = np.empty(values.shape[1], np.float32)
    in_threads(
        lambda i: compiled.rank_means(values, *ranges[i], network, first, last, means), ranges
    )
    return torch.from_numpy(means)


def gram(updates: Tensor) -> Tensor:
    """The `(n, n)` float64 inner products of the rows."""
    if not _worth_compiling(updates):
        return tensor.gram(updates)
    from strategies.rules.numerics.kernels import compiled

    values = updates.detach().contiguous().numpy()
    ranges = segments(values.shape[1], most=64)  # each range gives an n × n matrix
    parts = in_threads(lambda i: compiled.gram(values, *ranges[i]), ranges)
    lower = torch.from_numpy(np.sum(parts, axis=0))
    return lower.tril() + lower.tril(-1).T
