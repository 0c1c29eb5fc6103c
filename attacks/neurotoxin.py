"""The untargeted attack that the FL-OA paper calls Neurotoxin."""

from dataclasses import dataclass

from torch import Tensor

from attacks.base import Attack, Context, largest, require


@dataclass
class Neurotoxin(Attack):
    """Keep the update only where the global weights are among the largest; zero the rest.

    Args:
        share: The share of the coordinates that it keeps.
    """

    share: float = 0.75

    def __post_init__(self) -> None:
        require(0 < self.share <= 1, "share must be above 0 and at most 1")

    def corrupt(self, update: Tensor, context: Context) -> Tensor:
        return update * largest(context.weights.abs(), self.share)
