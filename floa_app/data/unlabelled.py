"""A file or folder of examples without labels, as the model takes them."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from floa_app.data.arrays import read_array, require_finite
from floa_app.data.decoding import Decoder
from floa_app.data.examples import TensorExamples
from floa_app.data.folders import image_paths
from floa_app.data.schema import Schema
from floa_app.data.site_files import kind_of
from floa_app.data.standardising import scaled
from floa_app.data.tables.cells import Cells, Conventions
from floa_app.data.tables.encoding import TableEncoding
from floa_app.data.tables.files import read_table
from floa_app.data.tables.headers import Header
from floa_app.data.tables.totals import without_totals
from floa_app.settings.given import Source
from floa_app.support.errors import InputError, blame

_IMAGES_AT_ONCE = 1024


@dataclass(frozen=True)
class Inputs:
    batches: Iterable[Tensor]
    known_by: pd.DataFrame
    """For each row of the file, what tells the user which it is."""
    examples: pd.Index
    """Those of its rows that `batches` hold."""
    warnings: list[str] = field(default_factory=list)
    cells: Cells | None = None
    """Of a table, which may name each row's site."""


def read_inputs(path: Source, about: Schema, conventions: Conventions) -> Inputs:
    if isinstance(path, Path) and not path.exists():
        raise InputError(f"{path} does not exist")
    kind = about["preprocessing"].get("kind")
    if kind_of(path) == "arrays":
        return _arrays(path, about)
    if kind == "table" and kind_of(path) != "images":
        return _table(path, TableEncoding.model_validate(about["preprocessing"]), conventions)
    if kind == "image" and isinstance(path, Path) and (paths := image_paths(path)):
        names = [os.path.relpath(own, path if path.is_dir() else path.parent) for own in paths]
        known_by = pd.DataFrame({"file": names}, dtype=object)
        return Inputs(_images(paths, about["preprocessing"]), known_by, known_by.index)
    wanted = {"table": "a table", "image": "images"}.get(kind, "an .npz file with `inputs`")
    raise InputError(f"this model takes {wanted}, and {path} holds none")


def _table(path: Source, how: TableEncoding, conventions: Conventions) -> Inputs:
    names = [column.name for column in how.features]
    table = read_table(path, Header(names, "column", min(2, len(names))))
    cells, warnings = without_totals(how.cells(table, conventions))
    inputs = how.inputs(cells)
    shown = table.frame if how.features[0].text else table.frame.drop(columns=names)
    others = shown.rename(columns=table.titles)
    others.insert(0, "row", others.index, allow_duplicates=True)
    return Inputs(
        [inputs], others, cells.table.frame.index, [*warnings, *_unseen(how, cells)], cells
    )


def _unseen(how: TableEncoding, cells: Cells) -> Iterator[str]:
    for column in how.features:
        if column.categories is not None:
            lacking = "has too few rows of, or none" if column.pooled else "lacks"
            unseen = (column.codes(cells) < 0) & (cells.categories(column.name) != "")
            if count := int(unseen.sum()):
                problem = (
                    f"is a category that training {lacking}; it and {count - 1} more are unknown"
                )
                yield f"{cells.fault(unseen, column.name, problem)}."


def _images(paths: list[str], how: Schema) -> Iterator[Tensor]:
    size = how["shape"][1:]
    mean, std = (torch.tensor(how[name])[:, None, None] for name in ("mean", "std"))

    images = Decoder.like(how).each(paths)
    for start in range(0, len(paths), _IMAGES_AT_ONCE):
        batch = []
        for path, pixels in zip(paths[start : start + _IMAGES_AT_ONCE], images, strict=False):
            if list(pixels.shape[1:]) != size:
                raise InputError(f"{path} is {list(pixels.shape[1:])}, and not {size} pixels")
            batch.append(np.broadcast_to(pixels, how["shape"]))
        yield (torch.from_numpy(np.stack(batch)).float() - mean) / std


def _arrays(path: Source, about: Schema) -> Inputs:
    with blame(str(path)):
        inputs = read_array(path, "inputs")
        if not len(inputs) or list(inputs.shape[1:]) != about["input-shape"]:
            wanted = ", ".join(map(str, ["n", *about["input-shape"]]))
            raise InputError(f"its inputs have shape {tuple(inputs.shape)}, and not ({wanted})")
        require_finite(inputs, "inputs")
        if about["integer-inputs"] and inputs.is_floating_point():
            raise InputError("its inputs must be whole numbers")
    known_by = pd.DataFrame({"row": np.arange(len(inputs))})
    inputs = inputs if about["integer-inputs"] else inputs.float()
    examples = scaled(TensorExamples(inputs, inputs), about["preprocessing"])
    return Inputs([examples.inputs_at(torch.arange(len(inputs)))], known_by, known_by.index)
