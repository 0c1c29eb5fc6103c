"""Data in memory, written as the files that the commands read, so that both read it alike."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, TensorDataset, default_collate

from floa_app.data.fields import packed
from floa_app.support.errors import InputError, blame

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


def write_data(data: Any, stem: Path) -> Path:
    """Returns the file's path, which ends in what suits the data."""
    if (table := as_table(data)) is not None:
        write_table(table, path := stem.with_name(f"{stem.name}.parquet"))
        return path
    inputs, targets = collated(data) if isinstance(data, Dataset) else _pair(data)
    if (targets := as_array(targets)).dtype.kind != "f" and targets.shape[1:] == (1,):
        targets = targets[:, 0]  # a column of classes
    write_arrays(path := stem.with_name(f"{stem.name}.npz"), inputs=inputs, targets=targets)
    return path


def write_arrays(path: Path, **given: Any) -> None:
    arrays: dict[str, Any] = {name: as_array(own) for name, own in given.items()}
    for name, array in arrays.items():
        if array.dtype.kind not in "fiub":
            raise InputError(f"the {name} must be a dense array of numbers, and are {array.dtype}")
    np.savez(path, **arrays)


def write_sites(sites: Mapping[Any, Any], folder: Path) -> None:
    folder.mkdir()
    for name, data in sites.items():
        with blame(f"site {name!r}"):
            if Path(text := str(name)).name != text or text.startswith("."):
                raise InputError("its name has to be one that a file can have")
            write_data(data, folder / text)


def write_table(frame: pd.DataFrame, path: Path) -> None:
    """Parquet wants texts for names, and one type in a column. The index is no input."""
    frame = frame.set_axis(list(map(str, frame.columns)), axis=1)
    if frame.columns.has_duplicates:
        raise InputError(f"two columns are called {frame.columns[frame.columns.duplicated()][0]!r}")
    frame.apply(_storable).to_parquet(path, index=False)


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
