"""Fit a few aggregation weights to a loss on the root data."""

from collections.abc import Callable

import torch
from torch import Tensor

from strategies.rules.numerics.arithmetic import weighted_sum


def loss_slopes(
    loss: Callable[[Tensor], Tensor], start: Tensor, updates: Tensor, coefficients: Tensor
) -> Tensor:
    """The loss's derivative by each coefficient of start + Σ coefficient · update."""
    with torch.enable_grad():
        weights = weighted_sum(coefficients, updates).detach().add_(start).requires_grad_()
        (gradient,) = torch.autograd.grad(loss(weights), weights)
    return (updates @ gradient).double().cpu().nan_to_num(0, 0, 0)


class Adam:
    """Adam (Kingma and Ba, 2015) with its usual constants, for a vector of a few numbers.

    `torch.optim.Adam` takes seconds to import its compiler, and rounds in another order.
    """

    def __init__(self, rate: float) -> None:
        self._rate, self._steps = rate, 0
        self._mean = self._square = torch.zeros((), dtype=torch.float64)

    def step(self, gradient: Tensor) -> Tensor:
        """What to subtract from the vector."""
        self._steps += 1
        self._mean = 0.9 * self._mean + 0.1 * gradient
        self._square = 0.999 * self._square + 0.001 * gradient.square()
        mean, square = self._mean / (1 - 0.9**self._steps), self._square / (1 - 0.999**self._steps)
        return self._rate * mean / (square.sqrt() + 1e-8)
