"""Data in memory, in the forms that the readers of files take, so that both read it alike."""

import hashlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, TensorDataset, default_collate

from floa_app.data.fields import packed
from floa_app.settings.given import Given
from floa_app.support.errors import InputError, blame
from floa_app.support.files import make_folder

LABEL = "label"

_STORED_AS_THEY_ARE = ("string", "integer", "floating", "decimal", "boolean", "date")


def is_read_on_demand(data: Any) -> bool:
    """A `Dataset` may be large, or draw its transforms afresh."""
    if isinstance(data, IterableDataset):
        raise InputError("an IterableDataset cannot be dealt to devices; give one with a length")
    return isinstance(data, Dataset) and type(data) is not TensorDataset


def as_table(data: Any) -> pd.DataFrame | None:
    """A pair is a table if its inputs are one, or if its targets are words."""
    if not _is_pair(data):
        return data if isinstance(data, pd.DataFrame) else None
    inputs, targets = data[0], as_array(data[1])
    if not isinstance(inputs, pd.DataFrame) and targets.dtype.kind in "fiub":
        return None
    frame = inputs if isinstance(inputs, pd.DataFrame) else pd.DataFrame(as_array(inputs))
    if len(frame) != len(targets):
        raise InputError(f"it has {len(frame)} inputs and {len(targets)} targets")
    columns = dict(zip(labels_of(data), targets.reshape(len(targets), -1).T, strict=True))
    if twice := [name for name in columns if name in frame]:
        raise InputError(f"the inputs hold the targets' column {twice[0]!r}; drop it from them")
    return frame.assign(**columns)


def labels_of(data: Any) -> list[str]:
    """What the targets of a pair are called in its table."""
    if not _is_pair(data):
        return []
    if isinstance(data[1], pd.DataFrame):
        return list(map(str, data[1].columns))
    if (targets := as_array(data[1])).ndim > 1 and targets.shape[1] > 1:
        return [f"{LABEL} {k}" for k in range(targets.shape[1])]
    return [str(getattr(data[1], "name", None) or LABEL)]


def held(data: Any, title: str) -> Given:
    """A table or arrays, from any form of data that `run` takes. Messages call it `title`."""
    if (table := as_table(data)) is not None:
        return held_table(table, title)
    inputs, targets = collated(data) if isinstance(data, Dataset) else _pair(data)
    if (targets := as_array(targets)).dtype.kind != "f" and targets.shape[1:] == (1,):
        targets = targets[:, 0]  # a column of classes
    return held_arrays(title, inputs=inputs, targets=targets)


def held_arrays(title: str, **given: Any) -> Given:
    """Arrays by name, as an .npz file has them."""
    arrays = {name: as_array(own) for name, own in given.items()}
    for name, array in arrays.items():
        if array.dtype.kind not in "fiub":
            raise InputError(f"the {name} must be a dense array of numbers, and are {array.dtype}")
    return Given(arrays, title)


def held_sites(sites: Any, title: str) -> Given:
    """Each site's table or arrays, by its name."""
    if not isinstance(sites, Mapping):
        raise InputError("expected a folder, or a dict with each site's data under its name")
    parts = {}
    for name, data in sites.items():
        with blame(f"site {name!r}"):
            if Path(text := str(name)).name != text or text.startswith("."):
                raise InputError("its name has to be one that a file can have")
            parts[text] = held(data, f"{title}/{text}")
    return Given(parts, title)


def held_table(frame: pd.DataFrame, title: str) -> Given:
    """With texts for names and Arrow's types, as a copy in Parquet has. The index is no input."""
    frame = frame.set_axis(list(map(str, frame.columns)), axis=1)
    if frame.columns.has_duplicates:
        raise InputError(f"two columns are called {frame.columns[frame.columns.duplicated()][0]!r}")
    typed = pyarrow.Table.from_pandas(frame.apply(_storable), preserve_index=False)
    return Given(typed.to_pandas(), title)


def copy_into(data: Given, name: str, home: Path) -> Path:
    """Write the data for other processes. It is named by its content, so that settings repeat."""
    make_folder(home, private=True)
    with tempfile.TemporaryDirectory(dir=home) as beside:  # so that it appears whole
        path, digest = _write(data, Path(beside, name)), hashlib.sha256()
        for file in sorted(path.iterdir()) if path.is_dir() else [path]:
            with file.open("rb") as content:
                digest.update(file.name.encode() + hashlib.file_digest(content, "sha256").digest())
        target = home / f"{digest.hexdigest()[:32]}{path.suffix}"
        return target if target.exists() else path.replace(target)


def _write(data: Given, stem: Path) -> Path:
    if isinstance(data.value, pd.DataFrame):
        data.value.to_parquet(path := stem.with_name(f"{stem.name}.parquet"), index=False)
    elif isinstance(data.value.get("inputs"), np.ndarray):
        np.savez(path := stem.with_name(f"{stem.name}.npz"), **data.value)
    else:
        (path := stem).mkdir()
        for name, site in data.value.items():
            _write(site, stem / name)
    return path


def _storable(column: pd.Series) -> pd.Series:
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    is_plain = column.dtype.kind != "O" or pd.api.types.infer_dtype(column) in _STORED_AS_THEY_ARE
    return column if is_plain else column.astype("str")


def collated(dataset: Any) -> list[Tensor]:
    """All of a `Dataset`'s inputs, and its targets if it has any."""
    items = [dataset[row] for row in range(len(dataset))]
    if not items:
        raise InputError("it is empty")
    parts = default_collate(items)
    parts = parts if isinstance(parts, list) else [parts]
    return [packed(own) if isinstance(own, Mapping) else own for own in parts]


def as_array(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if torch.is_tensor(values) else np.asarray(values)


def _is_pair(data: Any) -> bool:
    return isinstance(data, tuple) and len(data) == 2


def _pair(data: Any) -> tuple[Any, Any]:
    if not _is_pair(data):
        raise InputError(
            "expected a name, a path, a DataFrame, a Dataset or a tuple (inputs, targets), "
            f"not a {type(data).__name__}"
        )
    return data[0], data[1]
