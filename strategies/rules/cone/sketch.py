"""Short stand-ins for long vectors, which keep their inner products (a count sketch)."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

_WIDTH = 2048  # a cosine is then off by about 0.02


@dataclass(frozen=True)
class Sketch:
    """Folds a model's body and its output layer, each after a change of signs.

    Attributes:
        size: The number of weights.
        body: How many of them come before the output layer.
        seed: Of the signs. A device that knew it could hide a change from the sketch.
    """

    size: int
    body: int
    seed: int

    @property
    def parts(self) -> int:
        """The whole model is one part, and its body another if it has one."""
        return 2 if self.body else 1

    def __call__(self, rows: Tensor) -> Tensor:
        """The sketch of each of the `(n, d)` rows, on the CPU."""
        signs = self._signs.to(rows)
        pieces = slice(0, self.body), slice(self.body, self.size)
        return torch.cat([_folded(rows[:, own], signs[own]) for own in pieces], dim=1).cpu()

    def products(self, sketches: Tensor, other: Tensor) -> Tensor:
        """For each of the `(n, k)` sketches and each part, about its inner product with `other`."""
        terms = sketches.double() * other.double()
        sums = terms.sum(dim=1), terms[:, : min(self.body, _WIDTH)].sum(dim=1)
        return torch.stack(sums[: self.parts], dim=1)

    @cached_property
    def _signs(self) -> Tensor:
        draws = torch.Generator().manual_seed(self.seed)
        return torch.randint(2, (self.size,), generator=draws, dtype=torch.int8) * 2 - 1


def _folded(rows: Tensor, signs: Tensor) -> Tensor:
    found = rows.new_zeros(len(rows), min(_WIDTH, len(signs)))
    for piece, own in zip(rows.split(_WIDTH, dim=1), signs.split(_WIDTH), strict=True):
        found[:, : len(own)].addcmul_(piece, own)
    return found
