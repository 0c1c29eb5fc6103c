"""State on disk, for checkpoints and for nodes that change process between messages."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path

from floa_app.support.tensor_files import read_tensors, write_tensors
from floa_app.training.state import MemoryStore, State, needed, newest

FORMAT_VERSION = 1


class DiskStore:
    """One file `KEY.ROUND.safetensors` for each saved state."""

    def __init__(self, folder: Path, durable: bool = False) -> None:
        self._folder, self._durable = folder, durable
        self._listed: tuple[int, dict[str, list[int]]] | None = None
        """What was there when a round began. No other process adds to committed rounds."""

    def load(self, key: str, committed: int) -> State:
        if self._listed is None or self._listed[0] != committed:
            self._listed = committed, self._rounds()
        round_ = newest(self._listed[1][key], committed)
        return {} if round_ is None else read_tensors(self._path(key, round_), FORMAT_VERSION)[0]

    def save(self, key: str, round_: int, state: State) -> None:
        write_tensors(self._path(key, round_), state, FORMAT_VERSION, self._durable)
        if self._listed:
            self._listed[1][key].append(round_)

    def flush(self) -> None:
        """Everything is on disk already."""

    def prune(self, committed: int, checkpoints: Collection[int] = ()) -> None:
        self._keep(lambda rounds: needed(rounds, committed, checkpoints))

    def require_readable(self, committed: int) -> None:
        """Raise `InputError` if a state that the next round may need is damaged."""
        for key, rounds in self._rounds().items():
            if (round_ := newest(rounds, committed)) is not None:
                read_tensors(self._path(key, round_), FORMAT_VERSION)

    def rewind(self, committed: int) -> None:
        """Forget the rounds after `committed`, which are going to be played again."""
        self._keep(lambda rounds: [round_ for round_ in rounds if round_ <= committed])

    def _keep(self, choose: Callable[[list[int]], Collection[int]]) -> None:
        self._listed = None
        for key, rounds in self._rounds().items():
            for round_ in set(rounds).difference(choose(rounds)):
                self._path(key, round_).unlink(missing_ok=True)

    def _path(self, key: str, round_: int) -> Path:
        return self._folder / f"{key}.{round_}.safetensors"

    def _rounds(self) -> dict[str, list[int]]:
        rounds = defaultdict(list)
        for name in os.listdir(self._folder) if self._folder.exists() else ():
            if name.endswith(".safetensors"):
                key, round_, _ = name.split(".")
                rounds[key].append(int(round_))
        return rounds


class BufferedStore:
    """In memory until a checkpoint flushes it. Past `budget` bytes, new keys go to disk."""

    def __init__(self, disk: DiskStore, budget: int) -> None:
        self._disk, self._memory, self._room = disk, MemoryStore(), budget
        self._held: dict[str, bool] = {}
        self._unwritten: dict[str, int] = {}
        self._written = False

    def load(self, key: str, committed: int) -> State:
        return self._memory.load(key, committed) or self._disk.load(key, committed)

    def save(self, key: str, round_: int, state: State) -> None:
        if key not in self._held:
            size = sum(tensor.nbytes for tensor in state.values())
            self._held[key] = size <= self._room
            self._room -= size * self._held[key]
        if self._held[key]:
            self._memory.save(key, round_, state)
            self._unwritten[key] = round_
        else:
            self._disk.save(key, round_, state)
            self._written = True

    def flush(self) -> None:
        for key, round_ in self._unwritten.items():
            self._disk.save(key, round_, self._memory.load(key, round_))
        self._unwritten, self._written = {}, True

    def prune(self, committed: int, checkpoints: Collection[int] = ()) -> None:
        self._memory.prune(committed)
        if self._written:
            self._disk.prune(committed, checkpoints)
        self._written = False
