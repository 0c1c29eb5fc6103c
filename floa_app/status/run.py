"""A run's progress, from logs that may be growing."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from floa_app.deploy.party import FIGURES
from floa_app.runs.folder import FORMAT_VERSION
from floa_app.settings.reading import read_toml
from floa_app.support.errors import blame
from floa_app.support.files import read_json
from strategies.findings import FINDINGS, UNSEEN

Facts = dict[str, Any]

_OF_AN_EVALUATION = (*FIGURES, *(f"root-{name}" for name in FIGURES))
_LATE = ("no reply before the deadline", "had not fully arrived")


def is_held(lock: Path) -> bool:
    """Whether a process has the lock. Unlike a process id, that holds across containers."""
    try:
        with lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


@dataclass
class _Tail:
    """Reads each line of a log once, however often it is asked."""

    path: Path
    _offset: int = 0
    _last: bytes = b""

    def was_cut(self) -> bool:
        """By a run that went back to a checkpoint. Reading then starts anew."""
        found = b""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._offset - len(self._last))
            found = file.read(len(self._last))
        return found != self._last

    def new_lines(self) -> Iterator[Facts]:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._offset)
            for text in file:
                if not text.endswith(b"\n"):  # it is being written
                    return
                self._offset, self._last = self._offset + len(text), text
                yield json.loads(text)


@dataclass
class _Progress:
    metrics: _Tail
    audit: _Tail
    last: Facts = field(default_factory=dict)
    evaluation: Facts = field(default_factory=dict)
    skipped: int = 0
    findings: dict[int, tuple[str, str]] = field(default_factory=dict)
    last_round: list[Facts] = field(default_factory=list)

    def catch_up(self) -> None:
        for line in self.metrics.new_lines():
            self.last, self.skipped = line, self.skipped + bool(line["skipped"])
            if "loss" in line or "root-loss" in line:
                self.evaluation = {key: line[key] for key in _OF_AN_EVALUATION if key in line}
        for line in self.audit.new_lines():
            if self.last_round and self.last_round[0]["round"] != line["round"]:
                self.last_round = []
            self.last_round.append(line)
            if "finding" in line:
                found = line["finding"], line["why"]
                if found != UNSEEN or line["device"] not in self.findings:
                    self.findings[line["device"]] = found


class RunWatcher:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._progress = self._from_the_start()

    def look(self, names: dict[int, str]) -> Facts:
        folder = self._folder
        if self._progress.metrics.was_cut() or self._progress.audit.was_cut():
            self._progress = self._from_the_start()
        with blame(f"cannot read the logs in {folder}"):
            (progress := self._progress).catch_up()
        names = dict(enumerate(self._stored("run.json").get("device-names", []))) | names

        def about(device: int) -> Facts:
            return {"device": device, "name": names.get(device, f"device-{device}")}

        running, summary = is_held(folder / ".lock"), self._stored("summary.json")
        ended = summary.get("status") in ("finished", "failed")
        refused = [own for own in progress.last_round if not own["score"]]
        kinds = [kind for kind, _ in progress.findings.values()]
        return {
            "state": "running" if running else summary["status"] if ended else "stopped",
            "error": "" if running else summary.get("error", ""),
            "round": progress.last.get("round", 0),
            "rounds": read_toml(folder / "settings.toml").get("num-server-rounds"),
            "round-seconds": progress.last.get("seconds"),
            "selected": progress.last.get("selected", 0),
            "skipped": progress.last.get("skipped", ""),
            "skipped-rounds": progress.skipped,
            "evaluation": progress.evaluation,
            "refused": [
                about(own["device"])
                | {"late": any(words in own["reason"] for words in _LATE), "why": own["reason"]}
                for own in refused
            ],
            "findings": {kind: kinds.count(kind) for kind in FINDINGS},
            "suspects": [
                about(device) | {"why": why}
                for device, (kind, why) in sorted(progress.findings.items())
                if kind == "suspect"
            ],
            "checkpoint": self._checkpoint(),
        }

    def _from_the_start(self) -> _Progress:
        return _Progress(_Tail(self._folder / "metrics.jsonl"), _Tail(self._folder / "audit.jsonl"))

    def _stored(self, name: str) -> Facts:
        path = self._folder / name
        return read_json(path, FORMAT_VERSION) if path.exists() else {}

    def _checkpoint(self) -> Facts | None:
        found = []
        for path in (self._folder / "checkpoints").glob("round-*.safetensors"):
            with suppress(FileNotFoundError):  # the run has just thinned it out
                found.append((int(path.stem.removeprefix("round-")), path.stat().st_mtime))
        return dict(zip(("round", "time"), max(found), strict=True)) if found else None
