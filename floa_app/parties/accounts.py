"""What a device has spent of its budget of privacy. It pays before it trains."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from floa_app.support.errors import blame
from floa_app.support.files import read_json, replacing
from floa_app.training.budget import Budget, Spending
from floa_app.training.state import StateStore

FORMAT_VERSION = 1
SPENT = "its privacy budget is spent"


class Account(Protocol):
    def read(self) -> list[Spending]: ...
    def write(self, spent: Sequence[Spending]) -> None: ...


def pay(account: Account, budget: Budget, cost: Spending) -> float | None:
    """The ε spent so far; or None, and nothing is booked, if that would be over the budget."""
    spent = _with_rounds(account.read(), cost, 1)
    if (epsilon := budget.epsilon_of(spent)) > budget.epsilon:
        return None
    account.write(spent)
    return epsilon


def rounds_left(account: Account, budget: Budget, cost: Spending, most: int) -> int:
    """For how many more rounds `pay` will succeed, up to `most`."""
    spent = account.read()

    def is_over(rounds: int) -> bool:
        return budget.epsilon_of(_with_rounds(spent, cost, rounds)) > budget.epsilon

    return bisect_left(range(1, most + 1), True, key=is_over)


def _with_rounds(earlier: Sequence[Spending], cost: Spending, rounds: int) -> list[Spending]:
    steps = rounds * cost.steps + sum(own.steps for own in earlier if own[:2] == cost[:2])
    return [*(own for own in earlier if own[:2] != cost[:2]), cost._replace(steps=steps)]


@dataclass(frozen=True)
class AccountFile:
    """The account for secret noise. No restart or repeated round takes anything back."""

    path: Path

    def read(self) -> list[Spending]:
        if not self.path.exists():
            return []
        content = read_json(self.path, FORMAT_VERSION)
        with blame(f"cannot read {self.path}"):
            return [Spending(**own) for own in content["spent"]]

    def write(self, spent: Sequence[Spending]) -> None:
        content = {"format-version": FORMAT_VERSION, "spent": [own._asdict() for own in spent]}
        with replacing(self.path, durable=True) as file:
            file.write_text(json.dumps(content, indent=2), encoding="utf-8")


@dataclass(frozen=True)
class SeededAccount:
    """The account for seeded noise. It goes back with a checkpoint, since the noise does too."""

    store: StateStore
    device: int
    round: int

    def read(self) -> list[Spending]:
        saved = self.store.load(f"account-{self.device}", self.round - 1)
        rows = saved["spent"].tolist() if saved else []
        return [Spending(rate, multiplier, int(steps)) for rate, multiplier, steps in rows]

    def write(self, spent: Sequence[Spending]) -> None:
        state = {"spent": torch.tensor(spent, dtype=torch.float64)}
        self.store.save(f"account-{self.device}", self.round, state)
