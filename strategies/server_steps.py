"""What the server does to the rule's step before it moves the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from strategies.protocol.global_model import GlobalModel

State = Mapping[str, Tensor]


class About(NamedTuple):
    """What a transform may know of a step.

    Attributes:
        model: The one that it starts from.
        trusted: How many updates have a part in it.
        rows: Of all devices together, or 0 if the server is not told.
    """

    model: GlobalModel
    trusted: int
    rows: int = 0


class ServerStep(Protocol):
    """A transform of the step, such as a server optimiser."""

    def __call__(self, step: Tensor, about: About, state: State) -> tuple[Tensor, State]:
        """The new step and this transform's new state, under names that no other uses.

        `state` is not to be changed, since a round that is skipped leaves it as it was.
        """


def apply_steps(
    steps: Sequence[ServerStep], step: Tensor, about: About, state: State
) -> tuple[Tensor, State]:
    """The step after each transform in turn, and all their new state."""
    for transform in steps:
        step, own = transform(step, about, state)
        state = {**state, **own}
    return step, state


@dataclass(frozen=True)
class DriftCorrection:
    """The pooled correction: add the sum of all updates so far, over the number of devices.

    That is FedDyn's −h/α (Acar et al., 2021), with the rule's step in place of the mean update.

    Args:
        num_devices: All the federation's, selected or not.
    """

    num_devices: int
    decay: float = 0.0
    """The share of the sum that is forgotten in each round."""

    def __call__(self, step: Tensor, about: About, state: State) -> tuple[Tensor, State]:
        total = step * (about.trusted / self.num_devices)
        if "drift" in state:
            total.add_(state["drift"].to(step), alpha=1 - self.decay)
        return step + total, {"drift": total}
