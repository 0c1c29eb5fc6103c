"""A device's guard: how many numbers the auditor may learn about it, over all rounds and runs.

Each number is an equation in the device's values. With as many equations as values, gradient
matching solves them. With as many as the model has weights, they give the update itself.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from strategies.private import ledger
from strategies.private.keys import Keyring
from strategies.protocol.packets import RefusedError

FILE = "exposure.sqlite"
EXPOSED = "a private round would open too much about so little data, or so small a model"

_UNKNOWNS_A_NUMBER = 2
_MOST_COLUMNS = 64  # more hide no more, since an image's pixels mostly follow from each other


class ExposedError(RefusedError):
    """The guard stops a device. The text has the counts, and is for the device's own log."""


def unknowns_to_hide(numbers: int) -> int:
    """How many values, and how many weights, it takes to hide behind so many opened numbers."""
    return _UNKNOWNS_A_NUMBER * numbers


def values_in(rows: int, columns: int) -> int:
    """How many values a device's data counts as."""
    return rows * min(columns, _MOST_COLUMNS)


@dataclass(frozen=True)
class Guard:
    """What a run opens about one device, and what the device has to hide behind.

    Attributes:
        directions: The most inner products in a round. The update's length is one number more.
        rounds: In how many the device expects to take part.
        columns: The values in one example.
        weights: The model's trained values.
        rows: The device's examples, or None if that is unknown.
        account: The ledger of what was opened before. A simulation has none.
        run: Under this name the present run is booked there.
    """

    directions: int
    rounds: int
    columns: int
    weights: int
    rows: int | None = None
    account: Path | None = None
    run: str = ""

    def of_device(self, rows: int | None, keys: Keyring) -> "Guard":
        """For the device that has these examples and keys, and its account beside the keys."""
        account = keys.ledger.with_name(FILE) if keys.ledger else None
        return replace(self, rows=rows, account=account, run=keys.run)

    @property
    def a_round(self) -> int:
        """How many numbers one round opens."""
        return self.directions + 1

    @property
    def allowance(self) -> int:
        """How many may ever be opened."""
        values = self.weights if self.rows is None else values_in(self.rows, self.columns)
        return min(values, self.weights) // _UNKNOWNS_A_NUMBER

    def objection(self) -> str:
        """Why the device takes no part in this run, or no further one. Empty if it does."""
        booked = ledger.spent(self.account)
        now = max(booked.pop(self.run, 0) + self.a_round, self.rounds * self.a_round)
        if now + (earlier := sum(booked.values())) <= self.allowance:
            return ""
        before = f", after {earlier:,} in earlier runs," if earlier else ","
        limit = f"its {self.rows:,} rows of {self.columns:,} columns hide" if self.rows else ""
        if self.allowance == self.weights // _UNKNOWNS_A_NUMBER:
            limit = f"a model of {self.weights:,} weights hides"
        return f"the auditor would learn {now:,} numbers{before} and {limit} {self.allowance:,}"

    def rounds_left(self) -> int:
        """For how many more rounds the allowance lasts; 0 if the device objects to the run."""
        left = self.allowance - sum(ledger.spent(self.account).values())
        return 0 if self.objection() else left // self.a_round

    def pay(self) -> None:
        """Book a round, before its update leaves. Raises `ExposedError` if that is too much."""
        if objection := self.objection():
            raise ExposedError(objection)
        if self.account:
            ledger.spend(self.account, self.run, self.a_round)
