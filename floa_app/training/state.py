"""What devices and the auditor remember across rounds.

A state saved in a round is pending until the server names that round as committed, so a round
that is repeated starts again from the same state.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Protocol

from torch import Tensor

from strategies.audit.auditor import Memory

State = Mapping[str, Tensor]


class StateStore(Memory, Protocol):
    """Saved states by key and round, of which old ones can be dropped."""

    def flush(self) -> None:
        """Put what is saved on disk, if this store has one."""

    def prune(self, committed: int, checkpoints: Collection[int] = ()) -> None:
        """Forget what is needed neither after `committed` nor on going back to a checkpoint."""


def newest(rounds: Iterable[int], committed: int) -> int | None:
    return max((round_ for round_ in rounds if round_ <= committed), default=None)


def needed(rounds: Collection[int], committed: int, checkpoints: Collection[int]) -> list[int]:
    marks = {newest(rounds, mark) for mark in (committed, *checkpoints)}
    return [round_ for round_ in rounds if round_ > committed or round_ in marks]


class MemoryStore:
    def __init__(self) -> None:
        self._saved: dict[str, dict[int, State]] = defaultdict(dict)

    def load(self, key: str, committed: int) -> State:
        round_ = newest(self._saved[key], committed)
        return {} if round_ is None else self._saved[key][round_]

    def save(self, key: str, round_: int, state: State) -> None:
        self._saved[key][round_] = {name: tensor.clone() for name, tensor in state.items()}

    def flush(self) -> None:
        """It has no disk."""

    def prune(self, committed: int, checkpoints: Collection[int] = ()) -> None:
        for key, rounds in self._saved.items():
            if len(rounds) > 1:
                self._saved[key] = {r: rounds[r] for r in needed(rounds, committed, checkpoints)}
