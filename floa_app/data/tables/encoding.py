"""How rows become a model's inputs and targets."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel

from floa_app.data.examples import TensorExamples
from floa_app.data.tables.cells import Cells, Conventions, any_of
from floa_app.data.tables.columns import Column
from floa_app.data.tables.files import Sheet
from floa_app.data.tables.headers import Header
from floa_app.data.tables.survival import times_and_events
from floa_app.data.texts import TEXT_BYTES, as_bytes
from floa_app.support.errors import InputError
from floa_app.support.memory import require_memory

_MOST_INPUTS = 500_000_000


class TableEncoding(BaseModel):
    kind: Literal["table"] = "table"
    features: list[Column]
    targets: list[Column]
    not_missing: list[str] | None = None
    groups: list[str] | None = None
    """Rows that agree in these columns stay on one side of every split."""
    keeps_totals: bool | None = None
    """Whether rows of totals are examples in training, as they were in the first release."""
    made_for: Literal["tabular", "linear"] | None = None
    """The model for which the inputs were shaped."""
    survival: bool | None = None
    """Whether the targets are a time and an event."""

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.targets[0].categories or ())

    @property
    def header(self) -> Header:
        return Header([own.name for own in self.targets], fewest=1 if self.targets[0].text else 2)

    def cells(self, table: Sheet, conventions: Conventions) -> Cells:
        return Cells(table, replace(conventions, not_missing=self.not_missing or ()))

    def inputs(self, cells: Cells) -> torch.Tensor:
        require_columns(cells, self.features)
        if self.features[0].text:
            require_memory(3 * TEXT_BYTES * len(cells), "the texts", "leave out rows")
            return as_bytes(self.features[0].texts(cells))
        count = len(cells) * sum(column.width for column in self.features)
        if count > _MOST_INPUTS:
            raise InputError(
                f"with its categories spelt out, the table has over {_MOST_INPUTS:,} cells"
            )
        require_memory(8 * count, "the table with its categories spelt out", "set ignore-columns")
        return _side_by_side(cells, self.features)

    def examples(self, cells: Cells) -> TensorExamples:
        require_columns(cells, self.targets)
        for column in (own for own in self.targets if not own.text):
            require_labels(cells, column.name, bool(self.classes or self.survival))
        if self.survival:
            return TensorExamples(self.inputs(cells), times_and_events(cells, self.targets))
        if not self.classes:
            return TensorExamples(self.inputs(cells), _side_by_side(cells, self.targets))
        codes = self.targets[0].codes(cells)
        if (codes < 0).any():
            raise cells.fault(
                codes < 0, self.targets[0].name, "is a label that the training data lacks"
            )
        return TensorExamples(self.inputs(cells), torch.from_numpy(codes.astype(np.int64)))


def require_labels(cells: Cells, name: str, classes: bool = True) -> None:
    census = cells.census(name)
    words = cells.conventions.not_missing if classes else ()
    has_words = words and cells.matches(name, any_of(words)).any()
    if census.is_numeric and not (census.unit or census.has_dates or has_words):
        missing = np.isnan(cells.numbers(name))
    elif classes:
        missing = cells.categories(name) == ""
    else:
        missing = np.isnan(cells.numbers(name, census.unit))
    if missing.any():
        word = str(cells.table.frame[name].iloc[missing.argmax()]).strip()
        may_be_class = cells.text(name).iloc[missing.argmax()] and not census.is_numeric
        way = f", or if it is a class, set not-missing={word}" if may_be_class else ""
        raise cells.fault(missing, name, f"is no label; mend or remove the row{way}")


def require_columns(cells: Cells, columns: Sequence[Column]) -> None:
    present, wanted = set(cells.table.frame.columns), {column.name for column in columns}
    if absent := sorted(wanted - present):
        near = get_close_matches(absent[0], present - wanted, n=1)
        hint = f"; is {near[0]!r} meant to be {absent[0]!r}?" if near else ""
        names = f"column{'s' * (len(absent) > 1)} {', '.join(map(repr, absent))}"
        raise InputError(f"{cells.table.path} lacks the {names}{hint}")


def _side_by_side(cells: Cells, columns: Sequence[Column]) -> torch.Tensor:
    matrix = np.empty((len(cells), sum(column.width for column in columns)), np.float32)
    start = 0
    for column in columns:
        matrix[:, start : (start := start + column.width)] = column.encode(cells)
    return torch.from_numpy(matrix)
