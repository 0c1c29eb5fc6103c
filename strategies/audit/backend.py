"""What an auditor needs of the code that holds its examples and trains on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from strategies.audit.subject import Runner
from strategies.protocol.global_model import GlobalModel
from strategies.rules.root_data import Names

Tensors = dict[str, Tensor]
Loss = Callable[[Tensor, Tensor], Tensor]
Relabel = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Lesson(NamedTuple):
    """One training from the global model: on which root examples, and how each batch changes."""

    rows: np.ndarray
    seed: int
    relabel: Relabel | None = None


class Backend(ABC):
    """What holds the root examples, trains on them and runs the model. Rows count from 0.

    Attributes:
        network: What runs the model.
        targets: The examples' targets.
        labels: Each example's class; in a regression, the quantile of its target.
        num_classes: Of the task, whether the examples have them or not. 0 for a regression.
        loss: The mean loss of a batch, from its outputs and targets.
        example_losses: Each example's loss, if that is known. It only saves time.
        names: The user's words for the classes and columns, for the reasons of a finding.
    """

    network: Runner
    targets: Tensor
    labels: np.ndarray
    num_classes: int
    loss: Loss
    example_losses: Loss | None = None
    names: Names = Names()

    @property
    def is_regression(self) -> bool:
        """Whether the model's outputs estimate its targets, which are numbers."""
        return not self.num_classes and self.targets.is_floating_point()

    @abstractmethod
    def inputs(self, rows: np.ndarray, seed: int) -> Tensor:
        """These examples' inputs. `seed` is for any random transform."""

    @abstractmethod
    def train(
        self, model: GlobalModel, round_: int, lessons: Sequence[Lesson], remembers: bool = False
    ) -> Tensors:
        """The `updates`, a row for each lesson, and the first lesson's buffers under `buffer/`.

        A trainer that carries state from round to round adds `keeps-state`. It uses and keeps
        that state only if it `remembers`.
        """

    def opposite(self) -> Callable[[Tensor], Tensor] | None:
        """What turns a batch's targets into their opposite, where there is only one."""
        if self.num_classes == 2:
            return lambda targets: 1 - targets
        if not self.is_regression:
            return None
        return lambda targets: 2 * self.targets.mean(dim=0).to(targets) - targets

    def train_noisily(self, model: GlobalModel, round_: int, seed: int) -> Tensors:
        """If devices add noise, the `lengths` of honest updates with the least and the most."""
        return {}
