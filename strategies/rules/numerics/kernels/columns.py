"""Medians, trimmed means and inner products on the CPU, by ranges of columns."""

import numpy as np
import torch
from torch import Tensor

from strategies.rules.numerics.kernels import compiled
from strategies.rules.numerics.kernels.network import selection_network
from strategies.rules.numerics.kernels.threads import in_threads, segments


def rank_means(updates: Tensor, first: int, last: int) -> Tensor:
    values = updates.contiguous().numpy()
    network, ranges = selection_network(len(values), first, last), segments(values.shape[1])
    means = np.empty(values.shape[1], np.float32)
    in_threads(
        lambda i: compiled.rank_means(values, *ranges[i], network, first, last, means), ranges
    )
    return torch.from_numpy(means)


def gram(updates: Tensor) -> Tensor:
    values = updates.contiguous().numpy()
    ranges = segments(values.shape[1], most=64)  # each range gives an n × n matrix
    lower = torch.from_numpy(
        np.sum(in_threads(lambda i: compiled.gram(values, *ranges[i]), ranges), axis=0)
    )
    return lower.tril() + lower.tril(-1).T
