"""Gradients through recurrent layers in evaluation mode, which cuDNN refuses."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Run a forward pass on PyTorch's own kernels, whose backward pass works in either mode.

    cuDNN differentiates an RNN, GRU or LSTM only if its forward pass was in training mode. That
    mode would also turn dropout on.
    """
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled
