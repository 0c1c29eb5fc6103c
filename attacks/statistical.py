"""Colluding attacks that are built from the honest updates' mean and spread."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attacks.base import Attack, Context, require


def spread(honest: Tensor) -> Tensor:
    """Each coordinate's sample standard deviation; 0 for a lone update."""
    # Tensor.std is over ten times slower across rows.
    distances = (honest - honest.mean(dim=0)).abs_()
    # In units of the largest, so that the squares neither overflow nor vanish.
    unit = distances.amax(dim=0).clamp_(min=torch.finfo(honest.dtype).tiny)
    squares = distances.div_(unit).square_().sum(dim=0)
    return squares.div_(max(1, len(honest) - 1)).sqrt_().mul_(unit)


@dataclass
class ALIE(Attack):
    """A little is enough (Baruch et al., 2019): all send mean - z · standard deviation.

    Args:
        z: How many standard deviations the update lies below the mean.
    """

    z: float = 1.5

    def collude(self, own: Tensor, honest: Tensor, context: Context) -> Tensor:
        return honest.mean(dim=0) - self.z * spread(honest)


@dataclass
class IPM(Attack):
    """Inner product manipulation (Xie et al., 2020): all send -factor · mean.

    Args:
        factor: The reversed mean's length, over the honest mean's.
    """

    factor: float = 2.0

    def __post_init__(self) -> None:
        require(self.factor > 0, "factor must be above 0")

    def collude(self, own: Tensor, honest: Tensor, context: Context) -> Tensor:
        return -self.factor * honest.mean(dim=0)


@dataclass
class Mimic(Attack):
    """All copy one honest update (Karimireddy et al., 2022): by default the most extreme.

    Args:
        target: The position of the honest update to copy. With −1, the round's most extreme.
    """

    target: int = -1

    def collude(self, own: Tensor, honest: Tensor, context: Context) -> Tensor:
        if self.target >= 0:
            return honest[self.target % len(honest)]
        centred = (honest - honest.mean(dim=0)).double()
        return honest[torch.linalg.eigh(centred @ centred.T).eigenvectors[:, -1].abs().argmax()]
