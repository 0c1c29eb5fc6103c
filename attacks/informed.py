"""Attackers who know the defence, and have data like the root data."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attacks.base import Attack, Context, largest, require


def unit(vectors: Tensor) -> Tensor:
    """Each vector at length 1. A zero vector stays zero."""
    return torch.nn.functional.normalize(vectors, dim=-1, eps=1e-30)


def beside(covers: Tensor, payload: Tensor, ratio: float) -> Tensor:
    """Each cover plus a payload that is `ratio` times as long."""
    return covers + ratio * covers.norm(dim=-1, keepdim=True) * unit(payload)


@dataclass
class HiddenPayload(Attack):
    """Each real update carries the same payload: training on wrong labels.

    Args:
        ratio: The payload's length, over the real update's.
    """

    ratio: float = 1.0

    def __post_init__(self) -> None:
        require(self.ratio > 0, "ratio must be above 0")

    def collude(self, own: Tensor, honest: Tensor, context: Context) -> Tensor:
        return beside(own, context.insider().wrong_update(), self.ratio)


@dataclass
class OneClass(Attack):
    """All train correctly, but on the same class; in a regression, on a tenth of the range.

    Args:
        target: That class, or that tenth.
    """

    target: int = 0

    def collude(self, own: Tensor, honest: Tensor, context: Context) -> Tensor:
        return context.insider().class_update(self.target)


@dataclass
class OutsideMask(Attack):
    """A good update inside FL-OA's mask, and the reversed one, as large as can be, outside.

    Args:
        kappa: The share of the coordinates that it takes the mask to have.
    """

    kappa: float = 0.3

    def __post_init__(self) -> None:
        require(0 < self.kappa < 1, "kappa must be between 0 and 1")

    def collude(self, own: Tensor, honest: Tensor, context: Context) -> Tensor:
        good = context.insider().update()
        good = unit(good) * honest.norm(dim=1).median()
        ordered, count = honest.abs().sort(dim=0).values, len(own) + len(honest)

        def mask(update: Tensor) -> Tensor:
            """Equation 4, when all the attackers send `update`."""
            size = update.abs()

            def ranked(rank: int) -> Tensor:
                low = ordered[rank - len(own)] if rank >= len(own) else size * 0
                return size.clamp(low, ordered[rank] if rank < len(honest) else size + low)

            median = ranked((count - 1) // 2) / 2 + ranked(count // 2) / 2
            return largest(size + (size - median) / (median + 1e-8), self.kappa)

        inside = mask(good)
        # The payload grows until a tenth of the mask has moved on to it.
        crafted = good * inside
        for factor in (0.25, 0.5, 1, 2, 4, 8):
            candidate = torch.where(inside, 4 * good, -factor * good)
            if (mask(candidate) & ~inside).sum() > 0.1 * inside.sum():
                break
            crafted = candidate
        return crafted


@dataclass
class Sleeper(Attack):
    """Honest until round `wake`, to build a record; then the reversed update times `scale`.

    Args:
        wake: The first round in which it strikes.
        every: From then on it strikes once in so many rounds.
        scale: The reversed update's length, over the honest one's.
    """

    wake: int = 80
    every: int = 1
    scale: float = 3.0

    def __post_init__(self) -> None:
        require(min(self.wake, self.every, self.scale) > 0, "each option must be above 0")

    def corrupt(self, update: Tensor, context: Context) -> Tensor:
        awake = context.round >= self.wake and (context.round - self.wake) % self.every == 0
        return update * -self.scale if awake else update


@dataclass
class OnOffSleeper(Sleeper):
    """A sleeper that strikes in one round of `every`, and mends its record in the others."""

    wake: int = 30
    every: int = 3


@dataclass
class HiddenFlip(Attack):
    """Reverses all but the output layer, which then shows none of the cone audit's signs.

    Args:
        scale: The factor on the reversed layers.
    """

    scale: float = 1.0

    def __post_init__(self) -> None:
        require(self.scale > 0, "scale must be above 0")

    def corrupt(self, update: Tensor, context: Context) -> Tensor:
        last = context.layers[-1].start if context.layers else 0
        return torch.cat([update[:last] * -self.scale, update[last:]])
