"""What a rule may ask of a round's updates, wherever they are kept."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from strategies.rules.numerics.arithmetic import dots, norms, weighted_sum

MOST_DIRECTIONS = 32
"""The most vectors whose inner products with the updates a rule may ask for in a private round."""


class CannotAggregateError(ValueError):
    """This round's updates give no step, as when they do not meet the rule's precondition."""


class Updates(ABC):
    """n updates of d values each, sorted by device id."""

    is_on_disk = False
    """Whether they are kept on disk, in which case the matrix may not fit in memory."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """The number of updates, and of values in each."""

    @abstractmethod
    def matrix(self) -> Tensor:
        """All of them as one `(n, d)` tensor."""

    def blocks(self) -> Iterator[tuple[int, Tensor]]:
        """The matrix in blocks of columns, each with the number of its first column."""
        yield 0, self.matrix()

    def row(self, position: int) -> Tensor:
        """The `(d,)` update at this position."""
        return self.matrix()[position]

    def lengths(self) -> Tensor:
        """Each update's Euclidean norm, in float64."""
        return torch.stack([norms(block) for _, block in self.blocks()]).norm(dim=0)

    def inner_products(self, vector: Tensor) -> Tensor:
        """Each update's inner product with a `(d,)` vector, in float64."""
        parts = [dots(block, vector[at : at + block.shape[1]]) for at, block in self.blocks()]
        return torch.stack(parts).sum(dim=0)

    def weighted_sum(self, coefficients: Tensor) -> Tensor:
        """The `(d,)` sum of the updates, each times its coefficient."""
        return weighted_sum(coefficients, self.matrix())

    def __len__(self) -> int:
        return self.shape[0]


class Matrix(Updates):
    """Updates that are the rows of one tensor."""

    def __init__(self, rows: Tensor) -> None:
        self._rows = rows

    @property
    def shape(self) -> tuple[int, int]:
        return self._rows.shape[0], self._rows.shape[1]

    def matrix(self) -> Tensor:
        return self._rows


@dataclass(frozen=True)
class Masked(Updates):
    """All that a private audit shows of the updates, in float64 on the CPU."""

    claimed_lengths: Tensor
    directions: Tensor
    """The `(g, d)` vectors that the rule asked about."""
    products: Tensor
    """The updates' `(n, g)` inner products with them."""
    error: float = 0.0
    """The standard error of an update's cosine with a direction, if those were given noise."""

    def only(self, rows: Sequence[int]) -> "Masked":
        """Those of the updates."""
        lengths, products = self.claimed_lengths[rows], self.products[rows]
        return replace(self, claimed_lengths=lengths, products=products)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.products), self.directions.shape[1]

    def matrix(self) -> Tensor:
        raise CannotAggregateError("the rule reads the updates' values, which are masked")

    def lengths(self) -> Tensor:
        return self.claimed_lengths.to(self.directions.device)

    def inner_products(self, vector: Tensor) -> Tensor:
        asked = [torch.equal(direction, vector) for direction in self.directions]
        return self.products[:, asked.index(True)].to(vector.device)
