"""From Python's keywords to settings, which hold only numbers and text."""

import copy
import hashlib
import inspect
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import nn
from torch.utils.data import Dataset

from attacks import Attack
from floa_app.api.data import as_table, is_read_on_demand, labels_of, write_data, write_sites
from floa_app.api.isolation import Scope
from floa_app.assembly.functions import as_factory, is_plain
from floa_app.assembly.given import PREFIX, Given
from floa_app.data.cache import cache_folder
from floa_app.settings.lists import joined
from floa_app.settings.reading import with_canonical_keys
from floa_app.support.errors import InputError, blame
from floa_app.task import Task
from floa_app.training.trainers import Trainer
from strategies.rules import Rule

Values = dict[str, Any]

_CODE: dict[str, type] = {
    "strategy": Rule,
    "attack": Attack,
    "fault": Attack,
    "trainer": Trainer,
    "model": nn.Module,
    "task": Task,
}
_DATA = ("dataset", "test-dataset", "root-dataset", "sites")


@dataclass
class Translator:
    scope: Scope
    scratch: Path
    keeps_data: bool = False
    """In the cache, since a folder's settings name it, and its runs may be taken up again."""
    tables: list[pd.DataFrame] = field(default_factory=list)
    """Those that were given to train on."""

    def values(self, keywords: Mapping[str, Any]) -> Values:
        """A keyword that is None counts as not given."""
        given = with_canonical_keys((k, v) for k, v in keywords.items() if v is not None)
        if (labels := labels_of(given.get("dataset"))) and "label" not in given:
            with blame("dataset"):
                given |= {} if as_table(given["dataset"]) is None else {"label": joined(labels)}
        if is_read_on_demand(given.get("dataset")) and isinstance(
            given.get("test-dataset"), Dataset
        ):
            given["test-dataset"] = self._on_demand(given["test-dataset"])
        return {key: self.value(key, value) for key, value in given.items()}

    def value(self, key: str, value: Any) -> Any:
        if isinstance(value, str | os.PathLike | np.generic):
            return _scalar(value)
        if key in _CODE:
            return self._code(key, value)
        if key == "dataset" and is_read_on_demand(value):
            return self._on_demand(value)
        if key in _DATA:
            with blame(key):
                return self._file(key, value)
        if key.endswith("-options") and isinstance(value, Mapping):
            return " ".join(_option(key, name, own) for name, own in value.items())
        if isinstance(value, list | tuple | range | np.ndarray | pd.Index):
            return [_scalar(item) for item in value]
        return value

    def _code(self, key: str, value: Any) -> str:
        if name := _importable_name(key, value):
            return name
        return self._named(factory_of(key, value), label_for(value))

    def _on_demand(self, dataset: Any) -> str:
        return self._named(dataset, type(dataset).__name__)

    def _named(self, value: Any, label: str) -> str:
        names = (f"{PREFIX}{label}" + f"-{k}" * (k > 1) for k in count(1))
        name = next(own for own in names if own not in self.scope.objects)
        self.scope.objects[name] = Given(value)
        return name

    def _file(self, key: str, data: Any) -> str:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        if key != "sites":
            path = write_data(data, folder / key)
        elif isinstance(data, Mapping):
            write_sites(data, path := folder / key)
        else:
            raise InputError("expected a folder, or a dict with each site's data under its name")
        if key in ("dataset", "sites"):
            parts = data.values() if key == "sites" else [data]
            self.tables += [table for table in map(as_table, parts) if table is not None]
        path = _kept(path) if self.keeps_data else path
        self.scope.aliases[str(path)] = f"<{key}>"
        return str(path)


def factory_of(key: str, value: Any) -> Any:
    """An instance is copied each time, so that the caller's own never changes."""
    if isinstance(value, _CODE[key]):
        return partial(_copy_of, value)
    if not callable(value) or isinstance(value, (Rule, Attack)):
        wanted = f"a name, a function, a class or an instance of {_CODE[key].__name__}"
        raise InputError(f"{key}: expected {wanted}, not a {type(value).__name__}")
    return as_factory(key, value) if is_plain(key, value) else value


def _copy_of(value: Any, /) -> Any:
    if not isinstance(value, Task):
        return copy.deepcopy(value)
    return replace(value, model=copy.deepcopy(value.model))  # and not its data


def label_for(value: Any) -> str:
    named = value.func if isinstance(value, partial) else value
    return str(getattr(named, "__name__", type(named).__name__)).strip("<>").replace("+", "-")


def _importable_name(key: str, value: Any) -> str:
    """With it the commands can use the run's folder too. Empty if they would find another thing."""
    if not (inspect.isclass(value) or inspect.isfunction(value)) or value.__module__ == "__main__":
        return ""
    module = sys.modules.get(value.__module__)
    is_found = hasattr(module, "__file__") and getattr(module, value.__name__, None) is value
    means_the_same = is_plain(key, value) == is_plain(key, value, by_name=True)
    return f"{value.__module__}:{value.__name__}" if is_found and means_the_same else ""


def _scalar(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


def _option(key: str, name: str, value: Any) -> str:
    if not isinstance(value := _scalar(value), str | int | float | None):
        raise InputError(
            f"{key}: {name} must be a number or a text; bind anything else with functools.partial"
        )
    quote = ("'" if '"' in value else '"') if isinstance(value, str) else ""
    return f"{name}={quote}{value}{quote}"


def _kept(path: Path) -> Path:
    """Named by its content, so that the same data gives the same settings."""
    digest = hashlib.sha256()
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        with file.open("rb") as content:
            digest.update(file.name.encode() + hashlib.file_digest(content, "sha256").digest())
    home = cache_folder() / "given"
    if not (target := home / f"{digest.hexdigest()[:32]}{path.suffix}").exists():
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home) as beside:  # so that it appears whole
            Path(shutil.move(path, beside)).replace(target)
    return target
