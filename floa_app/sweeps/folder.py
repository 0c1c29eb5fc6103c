"""A sweep's folder: `sweep.json`, and a run folder for each cell."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from floa_app.runs.folder import Line, RunFolder
from floa_app.runs.migration import algorithm_of
from floa_app.runs.summary import is_result
from floa_app.settings.migration import from_version_1
from floa_app.support.errors import InputError, blame
from floa_app.support.files import read_json, write_json

FORMAT_VERSION = 2


@dataclass(frozen=True)
class SweepFolder:
    path: Path

    @property
    def manifest(self) -> Path:
        return self.path / "sweep.json"

    def require_free(self) -> None:
        """It is new, empty, or a sweep's."""
        with blame(f"output-dir {self.path}"):
            if self.manifest.exists():
                self.read()
            elif self.path.exists() and any(p.name[0] != "." for p in self.path.iterdir()):
                raise InputError("it is not empty, and holds no sweep; choose another")

    def read(self) -> Line:
        manifest = read_json(self.manifest, FORMAT_VERSION)
        with blame(f"cannot read {self.manifest}"):
            for cell in manifest["cells"] if manifest["format-version"] == 1 else ():
                cell["settings"] = from_version_1(cell["settings"])
        return manifest

    def write(self, content: Mapping[str, Any]) -> None:
        write_json(self.manifest, {"format-version": FORMAT_VERSION, **content})

    def cell(self, key: str) -> RunFolder:
        return RunFolder(self.path / "cells" / key)

    def summary(self, key: str) -> Line | None:
        """None for a cell that has not ended, or whose summary a power cut damaged."""
        try:
            return self.cell(key).read_json("summary.json")
        except InputError as error:
            if error.__cause__ is None:  # from a later release
                raise
            return None

    def finished(self, key: str) -> Line | None:
        summary = self.summary(key)
        return summary if summary and summary.get("status") == "finished" else None

    def has_result(self, key: str) -> bool:
        return is_result(self.summary(key) or {})

    def is_superseded(self, key: str, algorithm: str) -> bool:
        """Whether the cell ran, in whole or in part, with another algorithm than this one."""
        return algorithm_of(self.cell(key)) not in (algorithm, None)

    def set_aside(self, key: str) -> None:
        """Move a cell's folder to `superseded/`, which keeps every earlier result."""
        (aside := self.path / "superseded").mkdir(exist_ok=True)
        self.cell(key).path.rename(aside / f"{key}-{len(list(aside.glob(f'{key}-*'))) + 1}")
