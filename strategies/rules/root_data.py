"""What a rule at the auditor can ask of the root data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

REGRESSION_GROUPS = 10
"""Without classes, the root examples fall into so many groups, by their targets."""


@dataclass(frozen=True)
class References:
    """What training from the global model on one class, or one group of classes, looks like."""

    updates: Tensor
    examples: Tensor
    """How many root examples each has behind it. For a class that the root data lacks it is 0,
    and the update comes from giving other examples that label."""

    @property
    def known(self) -> Tensor:
        """Which of them come from real examples of their classes, and are no stand-ins."""
        return self.examples > 0


class RootData(Protocol):
    """What the auditor can do with the data that only it holds."""

    def update(self) -> Tensor:
        """Train from the global model as a device would, and return the `(d,)` update."""

    def loss(self, weights: Tensor, balanced: bool = False) -> Tensor:
        """The differentiable mean loss at `(d,)` weights; if `balanced`, classes count equally."""

    def references(self, most: int) -> References:
        """An update for each class, or for about `most` groups of them."""


@dataclass(frozen=True)
class Names:
    """The user's words for the data, as far as the auditor has them."""

    classes: Sequence[str] = ()
    columns: Mapping[str, int] = field(default_factory=dict)
    """A table's columns in their order, each with its number of the model's inputs."""


@dataclass(frozen=True)
class Rehearsal:
    """What honest devices would send, as far as the root data can show it."""

    references: References
    updates: Tensor
    """Of pretend devices of many sizes and kinds, on examples that the references lack."""
    has_classes: bool = True
    keeps_state: bool = False
    """Whether real devices carry something from round to round, as pretend ones do not."""
    layer: tuple[str, Tensor] | None = None
    """The largest dense layer's name, and its inputs for some of the references' examples."""
    mislabelled: Tensor | None = None
    """With two classes or a regression: two updates from training on the opposite targets."""
    class_means: Callable[[], tuple[str, Tensor] | None] = lambda: None
    """With over two classes: a dense output layer's name, and each class's mean inputs to it."""
    relabelled: Callable[[], Tensor | None] = lambda: None
    """With over two classes: the `(d,)` update from training with every label wrong."""
    names: Names = field(default_factory=Names)
    table: Tensor | None = None
    """For a table with named columns, some of the root data's inputs."""


class RootExamples(ABC):
    """What the auditor can do besides when the examples and the model are at hand.

    They are not where an app gives only its own functions.
    """

    @abstractmethod
    def rehearse(self, most: int, count: int) -> Rehearsal | None:
        """About `most` references and `count` pretend devices; None with too few examples."""

    @abstractmethod
    def outputs_on_noise(self, weights: Tensor, count: int) -> Tensor:
        """The outputs at `(d,)` weights for `count` random inputs, the same all round."""

    @abstractmethod
    def noisy_lengths(self) -> tuple[float, float] | None:
        """How long an honest update is with the least noise and with the most, if it has any."""
