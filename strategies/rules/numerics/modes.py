"""Passes that PyTorch's layers would refuse in their mode, of training or of evaluation."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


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


@contextmanager
def bearing_one_row(module: nn.Module) -> Iterator[None]:
    """Let BatchNorm use its running statistics for a lone value, which has none of its own."""

    def choose(layer: nn.Module, given: tuple[Tensor, ...]) -> None:
        layer.training = given[0].numel() > given[0].shape[1]

    layers = [own for own in module.modules() if isinstance(own, _BatchNorm) and own.training]
    with ExitStack() as undo:
        for layer in layers:
            undo.enter_context(layer.register_forward_pre_hook(choose))
            undo.callback(setattr, layer, "training", True)
        yield
