"""Noise in place of an update."""

from dataclasses import dataclass

from torch import Tensor

from attacks.base import Attack, Context, noise_like, require


@dataclass
class Gaussian(Attack):
    """Send independent draws from N(0, std²) in place of the update.

    Args:
        std: The standard deviation of each value.
    """

    std: float = 1.0

    ignores_update = True

    def __post_init__(self) -> None:
        require(self.std > 0, "std must be above 0")

    def corrupt(self, update: Tensor, context: Context) -> Tensor:
        return noise_like(update, context).mul_(self.std)
