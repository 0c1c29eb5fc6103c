"""Unreliable devices (Ma et al., Equation 4): the whole model is scaled, and noise is added."""

from dataclasses import dataclass

from torch import Tensor

from attacks.base import Attack, Context, noise_like, require


@dataclass
class Fault(Attack):
    """Upload scale · model + N(0, noise²), in a round with `unreliable-probability`.

    Args:
        scale: The factor on the whole model, from −1 to 1.
        noise: The standard deviation of what is added to each weight.
    """

    scale: float = 1.0
    noise: float = 0.0

    def __post_init__(self) -> None:
        require(-1 <= self.scale <= 1, "scale must be between -1 and 1")
        require(self.noise >= 0, "noise must not be negative")

    def corrupt(self, update: Tensor, context: Context) -> Tensor:
        model = context.weights + update
        return self.scale * model + self.noise * noise_like(update, context) - context.weights


@dataclass
class Inverted(Fault):
    """A fault, the paper's Case I: the model is negated, with a little noise."""

    scale: float = -1.0
    noise: float = 0.1


@dataclass
class Noisy(Fault):
    """A fault, the paper's Case II: the model shrinks a little, with much noise."""

    scale: float = 0.8
    noise: float = 0.5


@dataclass
class Halved(Fault):
    """A fault, the paper's Case III: the model is halved, with medium noise."""

    scale: float = 0.5
    noise: float = 0.3
