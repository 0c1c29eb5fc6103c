"""Attacks that need no knowledge and no cunning."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attacks.base import Attack, Context
from attacks.gaussian import Gaussian


@dataclass
class Scaling(Attack):
    """Send the honest update times `factor`.

    Args:
        factor: Any number. A negative one also reverses the update.
    """

    factor: float = 100.0

    def corrupt(self, update: Tensor, context: Context) -> Tensor:
        return update * self.factor


@dataclass
class FreeRider(Gaussian):
    """Contribute nothing, behind faint noise (Fraboni et al., 2021).

    Args:
        std: The noise's standard deviation.
    """

    std: float = 0.001


class NaN(Attack):
    """Send NaN in every coordinate."""

    def corrupt(self, update: Tensor, context: Context) -> Tensor:
        return torch.full_like(update, torch.nan)


class Infinity(Attack):
    """Send infinity in every coordinate."""

    def corrupt(self, update: Tensor, context: Context) -> Tensor:
        return torch.full_like(update, torch.inf)
