"""What a rule may ask of a round's updates, wherever they are kept."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol, cast

import torch
from torch import Tensor

from strategies.rules.base import Context, Outcome, Rule, Verdict
from strategies.rules.numerics.arithmetic import dots, norms, weighted_sum

MOST_DIRECTIONS = 32
"""That a rule may ask about in a private round."""

Decision = tuple[Verdict, Tensor | None]
"""A verdict, and the step unless it is the verdict's weighted sum of the updates."""


class Updates(ABC):
    """n updates of d values each, sorted by device id."""

    is_on_disk = False
    """Then the matrix may not fit in memory."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abstractmethod
    def matrix(self) -> Tensor:
        """All of them as one `(n, d)` tensor."""

    def blocks(self) -> Iterator[tuple[int, Tensor]]:
        """The matrix in blocks of columns, each with the number of its first column."""
        yield 0, self.matrix()

    def row(self, position: int) -> Tensor:
        return self.matrix()[position]

    def lengths(self) -> Tensor:
        return torch.stack([norms(block) for _, block in self.blocks()]).norm(dim=0)

    def inner_products(self, vector: Tensor) -> Tensor:
        parts = [dots(block, vector[at : at + block.shape[1]]) for at, block in self.blocks()]
        return torch.stack(parts).sum(dim=0)

    def weighted_sum(self, coefficients: Tensor) -> Tensor:
        return weighted_sum(coefficients, self.matrix())

    def __len__(self) -> int:
        return self.shape[0]


class Matrix(Updates):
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
    sketches: Tensor
    """Their cosines are roughly those between the updates."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.products), self.directions.shape[1]

    def matrix(self) -> Tensor:
        raise ValueError("the updates of a private round are masked")

    def lengths(self) -> Tensor:
        return self.claimed_lengths.to(self.directions.device)

    def inner_products(self, vector: Tensor) -> Tensor:
        asked = [torch.equal(direction, vector) for direction in self.directions]
        return self.products[:, asked.index(True)].to(vector.device)


class PrivateForm(Protocol):
    """What a rule needs to judge masked updates."""

    def directions(self, context: Context) -> Tensor:
        """The `(g, d)` vectors whose inner products with the updates it needs.

        The server sees them, and can rebuild examples from those that come from the root data.
        """

    def judge_masked(self, updates: Masked, context: Context) -> Verdict: ...


def private_form(rule: Rule) -> PrivateForm:
    # A subclass may judge in another way, which an inherited form would pass over.
    if "judge_masked" not in vars(type(rule)):
        raise ValueError(
            f"{rule.name} reads the updates' values, which are masked in a private round; "
            "fedavg, fltrust and fl-oa-cone can run privately"
        )
    return cast(PrivateForm, rule)


class UpdatesRule(Rule):
    """A rule that implements `weigh`, and so need not have all the updates in one tensor."""

    def weigh(self, updates: Updates, context: Context) -> Decision:
        raise NotImplementedError

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        return self.weigh(Matrix(updates), context)[0]

    def aggregate(self, updates: Tensor, context: Context) -> Outcome:
        if type(self).judge is not UpdatesRule.judge:
            return super().aggregate(updates, context)
        verdict, step = self.weigh(Matrix(updates), context)
        verdict.check(len(updates))
        return Outcome(verdict.combine(updates) if step is None else step, verdict)


def reads_in_parts(rule: Rule) -> bool:
    methods = type(rule).judge, type(rule).aggregate
    return isinstance(rule, UpdatesRule) and methods == (UpdatesRule.judge, UpdatesRule.aggregate)


def decide(rule: Rule, updates: Updates, context: Context) -> Decision:
    """Run any rule. One that implements `judge` or `aggregate` gets the matrix."""
    rule.check_count(len(updates))
    if isinstance(rule, UpdatesRule) and reads_in_parts(rule):
        verdict, step = rule.weigh(updates, context)
    elif rule.needs_root and not rule.returns_step:
        verdict, step = rule.judge(updates.matrix(), context), None
    else:
        outcome = rule(updates.matrix(), context)
        verdict, step = outcome.verdict, outcome.step
    verdict.check(len(updates))
    return verdict, step
