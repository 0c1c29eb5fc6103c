"""Attacks that flip signs or labels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attacks.base import Attack, Context, largest, require, uniform_like


@dataclass
class SignFlip(Attack):
    """Send the honest update times -scale.

    Args:
        scale: The reversed update's length, over the honest one's.
    """

    scale: float = 1.0

    def __post_init__(self) -> None:
        require(self.scale > 0, "scale must be above 0")

    def corrupt(self, update: Tensor, context: Context) -> Tensor:
        return update * -self.scale


@dataclass
class FocusedFlip(Attack):
    """Flip the signs of a random share of the coordinates, as the FL-OA paper defines it.

    Args:
        share: The share of the coordinates that are flipped.
    """

    share: float = 0.5

    def __post_init__(self) -> None:
        require(0 < self.share <= 1, "share must be above 0 and at most 1")

    def corrupt(self, update: Tensor, context: Context) -> Tensor:
        return torch.where(largest(uniform_like(update, context), self.share), -update, update)


class LabelFlip(Attack):
    """Train with class c labelled as class (classes - 1 - c), or with a regression's signs flipped.

    A table's regression is centred, so that mirrors it. Survival times are put in reverse order.
    """

    def check(self, context: Context) -> None:
        require(
            context.objective in ("", "survival"), f"it cannot flip {context.objective} targets"
        )

    def poison(self, inputs: Tensor, targets: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        if context.objective == "survival":
            times, events = targets.T
            return inputs, torch.stack([times.max() - times, events], dim=1)
        return inputs, context.num_classes - 1 - targets if context.num_classes else -targets


@dataclass
class Relabel(Attack):
    """Trains with one class labelled as another, and is honest about the rest.

    Args:
        source: The class whose examples get the wrong label.
        target: The label that they get.
    """

    source: int = 0
    target: int = 1

    def __post_init__(self) -> None:
        require(self.source != self.target, "source and target must differ")

    def check(self, context: Context) -> None:
        for label in (self.source, self.target):
            require(0 <= label < context.num_classes, f"the task has no class {label}")

    def poison(self, inputs: Tensor, targets: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        return inputs, torch.where(targets == self.source, self.target, targets)
