"""Long work in short slices, for a machine that is lent for minutes at a time."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from floa_app.support.files import read_json, write_json

_FORMAT_VERSION = 1


@dataclass
class Slice:
    """One call's share of the work, and what all calls have found so far.

    Attributes:
        folder: Holds `progress.json` and the runs.
        deadline: By `time.monotonic`.
        device: Where the work is done.
        settings: The command's KEY=VALUE arguments.
        was_cut_short: Whether some work had to wait for the next slice.
    """

    folder: Path
    deadline: float
    device: torch.device
    settings: Sequence[str] = ()
    was_cut_short: bool = False
    _has_worked: bool = False

    @property
    def machine(self) -> str:
        """The hardware and PyTorch's version."""
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"
        return f"{name}, PyTorch {torch.__version__}"

    @property
    def is_over(self) -> bool:
        """Whether the deadline has passed."""
        return time.monotonic() >= self.deadline

    def may_start(self) -> bool:
        """Whether to begin one more piece of work. The first is allowed, so that a slice helps."""
        self.was_cut_short |= self._has_worked and self.is_over
        self._has_worked = True
        return not self.was_cut_short

    def found(self, section: str) -> dict[str, Any]:
        """What has been noted under this heading."""
        return dict(self._progress().get(section, {}))

    def note(self, section: str, name: str, finding: Any) -> None:
        """Keep a finding for later slices."""
        changed = {section: self.found(section) | {name: finding}}
        write_json(self.folder / "progress.json", self._progress() | changed)

    def _progress(self) -> dict[str, Any]:
        if (path := self.folder / "progress.json").exists():
            return read_json(path, _FORMAT_VERSION)
        return {"format-version": _FORMAT_VERSION}
