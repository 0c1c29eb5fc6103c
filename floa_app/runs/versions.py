"""A party's numbered models, in `models/`. Each is a small run folder, and one is the current."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from floa_app.runs.folder import RunFolder
from floa_app.support.errors import InputError
from floa_app.support.files import make_folder, read_json, write_json

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Versions:
    """Those in the folder of a `party`: the server, or a site."""

    party: Path

    def numbers(self) -> list[int]:
        """In rising order."""
        return sorted(int(own.name) for own in self._path.glob("[0-9]*") if own.name.isdecimal())

    def folder(self, number: int) -> RunFolder:
        """That version's, whether it exists or not."""
        return RunFolder(self._path / str(number))

    @property
    def current(self) -> int:
        """The one in use; 0 before the first."""
        path = self._path / "current.json"
        return int(read_json(path, FORMAT_VERSION)["version"]) if path.exists() else 0

    def use(self, number: int) -> None:
        """Make that version the current one."""
        if number not in (known := self.numbers()):
            has = f"the versions {', '.join(map(str, known))}" if known else "no model yet"
            raise InputError(f"there is no version {number}; {self.party} has {has}")
        write_json(
            self._path / "current.json", {"format-version": FORMAT_VERSION, "version": number}
        )

    @contextmanager
    def adding(self, number: int) -> Iterator[RunFolder]:
        """An empty folder, which becomes that version, and the current one, once it is whole."""
        shutil.rmtree(new := self._path / ".new", ignore_errors=True)
        make_folder(new, private=True)
        yield RunFolder(new)
        new.rename(self.folder(number).path)
        self.use(number)

    @property
    def _path(self) -> Path:
        return self.party / "models"


def folder_of(path: Path) -> RunFolder:
    """The folder with the model that `path` stands for: a run's own, or a party's current one."""
    if current := (versions := Versions(path)).current:
        return versions.folder(current)
    is_party = (path / "party.toml").exists()
    folder = RunFolder(path / "run" if is_party else path)
    if folder.exists() or folder.size("model.safetensors"):
        return folder
    if is_party:
        raise InputError(f"{path} has no model yet; a site gets one when the server's run ends")
    raise InputError(f"{path} is not the folder of a run, or of a server that has run")
