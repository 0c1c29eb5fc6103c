"""What a user's `task` factory returns. This module imports no torch, for the sake of `--help`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer
    from torch.utils.data import Dataset


@dataclass(frozen=True)
class Task:
    """Your own model, loss or data. The devices and the auditor train by the same recipe.

    Without `train` and `test`, the data comes from `dataset` or `sites`, as in any run. Then
    `loss` gets a table's labels as the table has them, with a column for each.

    Attributes:
        model: A module, or a function that makes one. That gets `input_shape` and `num_classes`
            if it has such parameters without a default.
        train: `(input, target)` pairs, which are split among the devices and the auditor.
            An input may be a dict. A whole number is a class, counted from 0. docs/extending.md
            says what other targets mean.
        test: Pairs on which the server evaluates.
        loss: `loss(outputs, targets)`, a batch's mean. By default cross-entropy or squared error.
        optimizer: `optimizer(parameters, lr=...)`, made anew each round. By default plain SGD.
        metrics: `metrics(outputs, targets)` on the whole test set, giving named numbers.

    Examples:
        >>> from torch import nn
        >>> task = Task(lambda input_shape: nn.Linear(input_shape[0], 1), loss=nn.HuberLoss())
    """

    model: nn.Module | Callable[..., nn.Module]
    train: Dataset[Any] | None = None
    test: Dataset[Any] | None = None
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    optimizer: Callable[..., Optimizer] | None = None
    metrics: Callable[[Tensor, Tensor], Mapping[str, float]] | None = None
