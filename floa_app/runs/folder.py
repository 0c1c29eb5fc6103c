"""The run's folder. `docs/run-folder.md` describes its files."""

import json
import math
import re
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from floa_app.settings.model import FIELDS, Settings
from floa_app.settings.stored import stored_settings
from floa_app.support.errors import InputError, blame
from floa_app.support.files import make_folder, read_json, sync, write_json, write_toml

FORMAT_VERSION = 2
_LOCK = ".lock"

Line = dict[str, Any]


@dataclass(frozen=True)
class RunFolder:
    """The files of one run."""

    path: Path

    @classmethod
    def planned(
        cls, output_dir: Path | str | None, label: str = "run", resumes: bool = False
    ) -> "RunFolder":
        """Where a run will go. Nothing is written yet."""
        if resumes and not output_dir:
            raise InputError("resume needs output-dir, the folder of the run")
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{re.sub(r'[^a-z0-9]+', '-', label.lower())}"
        folder = cls(
            Path(output_dir or f"runs/{name}-{secrets.token_hex(2)}").expanduser().absolute()
        )
        if not folder.path.exists() or (resumes and folder.exists()):
            return folder
        # A run that was killed while it set its folder up leaves these.
        spared = (
            ("schema.json", "settings.toml", "detector.safetensors")
            if resumes and (folder.path / _LOCK).exists()
            else ()
        )
        if not folder.path.is_dir() or any(
            p.name not in spared and not (spared and p.name.startswith("."))
            for p in folder.path.iterdir()
        ):
            hint = "choose another, or set resume=true" if folder.exists() else "choose another"
            raise InputError(f"output-dir {folder.path} already exists and is not empty; {hint}")
        return folder

    def exists(self) -> bool:
        return (self.path / "run.json").exists()

    @contextmanager
    def opened(
        self, settings: Settings, schema: Mapping[str, Any], private: bool
    ) -> Iterator[None]:
        """Create the folder or take it up again, and keep other processes out meanwhile.

        A folder of an earlier format version has today's from here on. Only its owner can enter a
        `private` one.
        """
        with ExitStack() as stack:
            with blame(f"cannot use the run's folder {self.path}"):
                make_folder(self.path, private)
                try:  # `floa status` holds the lock for a moment
                    stack.enter_context(FileLock(self.path / _LOCK, timeout=0.5))
                except Timeout:
                    raise InputError("another run is using it") from None
                if self.exists() and not (settings.run.resume or settings.run.resume_from):
                    raise InputError("another run has just taken it")
                # In this order, a migration that is cut short can be made again.
                write_json(self.path / "schema.json", {**schema, "format-version": FORMAT_VERSION})
                self._write_settings(settings)
                if not self.exists():
                    if detector := settings.defence.detector:
                        shutil.copyfile(detector, self.path / "detector.safetensors")
                    self.note({"experiment-id": secrets.token_hex(8)})
                self.note({"format-version": FORMAT_VERSION})
            yield

    def note(self, facts: Mapping[str, Any]) -> None:
        """Add to `run.json`."""
        known = self.read_json("run.json") if self.exists() else {"format-version": FORMAT_VERSION}
        write_json(self.path / "run.json", {**known, **facts})

    def _write_settings(self, settings: Settings) -> None:
        # Without these, the file can be run again.
        config = settings.as_config(FIELDS.keys() - {"output-dir", "resume", "resume-from"})
        write_toml(self.path / "settings.toml", config)

    @property
    def version(self) -> int:
        """The format version of `run.json`, which covers the settings and the logs."""
        return int(self.read_json("run.json")["format-version"]) if self.exists() else 1

    @property
    def experiment_id(self) -> str:
        return str(self.read_json("run.json")["experiment-id"])

    @property
    def state(self) -> Path:
        return self.path / "state" / self.experiment_id

    @property
    def parties(self) -> Path:
        """The simulated devices' and auditors' state."""
        return self.state / "parties"

    def summary(self) -> Line:
        """`summary.json`, or nothing before the run's first end."""
        return self.read_json("summary.json") if self.size("summary.json") else {}

    def saved_model(self) -> Path:
        if not (file := self.path / "model.safetensors").exists():
            raise InputError(f"the run in {self.path} has saved no model; let it finish")
        return file

    def size(self, name: str) -> int:
        return (self.path / name).stat().st_size if (self.path / name).exists() else 0

    def sync(self, name: str) -> int:
        """Put a log on disk, and return its size."""
        sync(self.path / name)
        return self.size(name)

    def remove_state(self) -> None:
        shutil.rmtree(self.path / "state", ignore_errors=True)

    def append(self, name: str, lines: Iterable[Line]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(_finite(line)) + "\n" for line in lines)

    def read_lines(self, name: str) -> list[Line]:
        return list(self.lines(name))

    def lines(self, name: str, most: int | None = None) -> Iterator[Line]:
        if (path := self.path / name).exists():
            with blame(f"cannot read {path}"), path.open(encoding="utf-8") as file:
                # A last line without its end is being written, or was cut off by a crash.
                yield from (json.loads(own) for own in islice(file, most) if own.endswith("\n"))

    def read_json(self, name: str) -> Line:
        return read_json(self.path / name, FORMAT_VERSION)

    def write(self, name: str, content: Mapping[str, Any]) -> None:
        write_json(self.path / name, {"format-version": FORMAT_VERSION, **_finite(content)})

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self.write("summary.json", summary)

    def settings(self) -> Settings:
        return stored_settings(self.path / "settings.toml", self.version)


def _finite(value: Any) -> Any:
    """JSON has no NaN, and a diverged model's loss is one."""
    if isinstance(value, Mapping):
        return {key: _finite(own) for key, own in value.items()}
    if isinstance(value, list):
        return [_finite(own) for own in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
