"""A sweep's folder: `sweep.json`, and a run folder for each cell."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from floa_app.errors import InputError, blame
from floa_app.files import read_json, write_json
from floa_app.runs.folder import Line, RunFolder
from floa_app.runs.summary import is_result

FORMAT_VERSION = 1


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
        return read_json(self.manifest, FORMAT_VERSION)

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
