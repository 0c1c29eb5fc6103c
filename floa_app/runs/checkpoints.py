"""The server's checkpoints. Writing one, in a single rename, is what commits a round."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from floa_app.parties.disk_store import DiskStore
from floa_app.runs.finish_file import FINISH
from floa_app.runs.folder import RunFolder
from floa_app.runs.trail import LogEnd
from floa_app.support.errors import InputError, blame
from floa_app.support.tensor_files import read_tensors, write_tensors
from strategies.protocol.packets import digest

FORMAT_VERSION = 1
LOGS = ("audit.jsonl", "metrics.jsonl")
_OF_A_FINISHED_RUN = (
    "errors.json",
    "comparison.json",
    "summary.json",
    "devices.csv",
    "model.safetensors",
    FINISH,
    "progress.png",
    "trigger.png",
)


@dataclass(frozen=True)
class Checkpoint:
    round: int
    tensors: dict[str, Tensor]
    head: LogEnd
    log_sizes: dict[str, int]


@dataclass(frozen=True)
class Checkpoints:
    folder: RunFolder

    def rounds(self) -> list[int]:
        paths = (self.folder.path / "checkpoints").glob("round-*.safetensors")
        return sorted(int(path.stem.removeprefix("round-")) for path in paths)

    def read(self, round_: int) -> Checkpoint:
        tensors, notes = read_tensors(path := self._path(round_), FORMAT_VERSION)
        with blame(f"{path} is damaged"):
            facts = {"head": notes["head"], "log_sizes": notes["log_sizes"]}
            if "digest" in notes and notes["digest"] != digest(tensors, facts):
                raise InputError("it is not as it was written")
            return Checkpoint(round_, tensors, LogEnd(**notes["head"]), notes["log_sizes"])

    def write(self, round_: int, tensors: dict[str, Tensor], head: LogEnd) -> None:
        facts = {"head": vars(head), "log_sizes": {name: self.folder.sync(name) for name in LOGS}}
        notes = {**facts, "digest": digest(tensors, facts)}
        write_tensors(self._path(round_), tensors, FORMAT_VERSION, True, **notes)

    def thin(self, every: int, keep: int) -> None:
        """Keep the newest, and the last `keep` at multiples of `every`."""
        rounds = self.rounds()
        kept = {*[round_ for round_ in rounds if round_ % every == 0][-keep:], *rounds[-1:]}
        for round_ in set(rounds) - kept:
            self._path(round_).unlink()

    def choose(self, round_: int | None) -> Checkpoint:
        """That round's, or for None the newest. Before the first, an empty one of round 0."""
        rounds = self.rounds()
        if round_ and round_ not in rounds:
            raise InputError(f"resume-from = {round_}, but the checkpoints are of rounds {rounds}")
        if not rounds:
            return Checkpoint(0, {}, LogEnd(), dict.fromkeys(LOGS, 0))
        try:
            return self._whole(round_ or rounds[-1])
        except InputError as damage:
            whole = next(filter(self._is_whole, reversed(rounds)), None)
            way_on = f"use resume-from={whole}" if whole else "no other checkpoint is whole"
            raise InputError(f"{damage}; {way_on}") from damage

    def _is_whole(self, round_: int) -> bool:
        with suppress(InputError):
            return bool(self._whole(round_))
        return False

    def _whole(self, round_: int) -> Checkpoint:
        """With the logs and the parties' state that belong to it."""
        checkpoint = self.read(round_)
        for name, size in checkpoint.log_sizes.items():
            if self.folder.size(name) < size:
                raise InputError(f"{self.folder.path / name} is shorter than at round {round_}")
        DiskStore(self.folder.parties).require_readable(round_)
        return checkpoint

    def rewind(self, checkpoint: Checkpoint) -> None:
        """Cut the logs back to the checkpoint. What came after moves to `abandoned/`.

        A saved model stays in its place, and usable, until the run saves another.
        """
        path, later = self.folder.path, [r for r in self.rounds() if r > checkpoint.round]
        longer = [name for name in LOGS if self.folder.size(name) > checkpoint.log_sizes[name]]
        if longer or later:
            aside = path / "abandoned" / str(len(list(path.glob("abandoned/*"))) + 1)
            aside.mkdir(parents=True)
            for name in (*LOGS, *_OF_A_FINISHED_RUN):
                if (path / name).exists():
                    shutil.copyfile(path / name, aside / name)
            if (path / "adapter").exists():
                shutil.copytree(path / "adapter", aside / "adapter")
            for round_ in later:
                self._path(round_).rename(aside / self._path(round_).name)
        for name in longer:
            os.truncate(path / name, checkpoint.log_sizes[name])

    def _path(self, round_: int) -> Path:
        return self.folder.path / "checkpoints" / f"round-{round_}.safetensors"
