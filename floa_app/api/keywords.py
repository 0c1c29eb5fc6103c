"""From Python's keywords to the values of settings."""

import copy
import inspect
import os
import sys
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
from floa_app.api.data import as_table, copy_into, held, held_sites, is_read_on_demand, labels_of
from floa_app.assembly.functions import as_factory, is_plain
from floa_app.settings.given import PREFIX, Given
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
    """Turns the keywords of one call into values that `validate` takes."""

    copies: Path | None = None
    """Where data in memory is copied to, if other processes or later commands will read it."""
    titles: set[str] = field(default_factory=set)
    tables: list[pd.DataFrame] = field(default_factory=list)
    """Those that were given to train on."""

    def values(self, keywords: Mapping[str, Any]) -> Values:
        """A keyword that is None counts as not given."""
        given = with_canonical_keys((k, v) for k, v in keywords.items() if v is not None)
        if (labels := labels_of(given.get("dataset"))) and "label" not in given:
            with blame("dataset"):
                given |= {} if as_table(given["dataset"]) is None else {"label": joined(labels)}
        test = given.get("test-dataset")
        if is_read_on_demand(given.get("dataset")) and isinstance(test, Dataset):
            given["test-dataset"] = self._on_demand(test)
        return {key: self.value(key, value) for key, value in given.items()}

    def value(self, key: str, value: Any) -> Any:
        if isinstance(value, str | os.PathLike | np.generic | Given):
            return _scalar(value)
        if key in _CODE:
            return self._code(key, value)
        if key == "dataset" and is_read_on_demand(value):
            return self._on_demand(value)
        if key in _DATA:
            with blame(key):
                return self._data(key, value)
        if key.endswith("-options") and isinstance(value, Mapping):
            return " ".join(_option(key, name, own) for name, own in value.items())
        if isinstance(value, list | tuple | range | np.ndarray | pd.Index):
            return [_scalar(item) for item in value]
        return value

    def _code(self, key: str, value: Any) -> str | Given:
        return _importable_name(key, value) or self._numbered(code_for(key, value))

    def _on_demand(self, dataset: Any) -> Given:
        return self._numbered(Given(dataset, PREFIX + type(dataset).__name__))

    def _data(self, key: str, data: Any) -> Given:
        given = held_sites(data, f"<{key}>") if key == "sites" else held(data, f"<{key}>")
        if key in ("dataset", "sites"):
            parts = data.values() if key == "sites" else [data]
            self.tables += [table for table in map(as_table, parts) if table is not None]
        given.copy = self.copies and copy_into(given, key, self.copies)
        return self._numbered(given)

    def _numbered(self, given: Given) -> Given:
        """A sweep may have several of one name."""
        titles = (f"{given.title}-{k}" if k > 1 else given.title for k in count(1))
        given.title = next(own for own in titles if own not in self.titles)
        self.titles.add(given.title)
        return given


def code_for(key: str, value: Any) -> Given:
    """What makes the rule, model or the like. An instance is copied, so that it never changes."""
    if isinstance(value, _CODE[key]):
        factory: Any = partial(_copy_of, value)
    elif callable(value) and not isinstance(value, (Rule, Attack)):
        factory = as_factory(key, value) if is_plain(key, value) else value
    else:
        wanted = f"a name, a function, a class or an instance of {_CODE[key].__name__}"
        raise InputError(f"{key}: expected {wanted}, not a {type(value).__name__}")
    return Given(factory, PREFIX + label_for(value))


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
