"""Several columns end to end, so that their text is parsed in one go.

A call to pandas costs as much as a few thousand cells do, which a wide table would pay for each
of its columns.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from numbers import Real

import numpy as np
import pandas as pd

from floa_app.data.tables import dates, numbers
from floa_app.data.tables.headers import tidy

MISSING = ("", "?", "na", "n/a", "#n/a", "nan", "null")
MISSING_NUMBER = (*MISSING, "none", "-", "–", "—")

_CELLS_AT_ONCE = 200_000
_NO_WORD = -1


@dataclass(frozen=True)
class Census:
    """How many of a column's cells look like what."""

    filled: int = 0
    number_like: int = 0
    bare: int = 0
    dates: int = 0
    units: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "Census") -> "Census":
        return Census(**{name: own + getattr(other, name) for name, own in vars(self).items()})

    @property
    def is_numeric(self) -> bool:
        """Whether most of the values look like numbers. The others are then mistakes."""
        return 2 * self.number_like >= self.filled

    @property
    def has_dates(self) -> bool:
        return 2 * self.dates > self.filled

    @property
    def unit(self) -> str:
        """The commonest, if most of the values are numbers and most of those have a unit."""
        counted = self.units.total()
        is_quantity = counted > self.bare and 2 * (counted + self.bare) > self.filled
        return self.units.most_common(1)[0][0] if is_quantity else ""


class Block:
    """The cells of a frame's columns. A `span` is one column's place among them."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self.names, self.rows = list(frame.columns), len(frame)
        text, stored = _end_to_end(frame)
        self.stored = stored
        """What a workbook or a Parquet file holds as numbers, which leave no doubt."""
        self._frame, self._written = frame, text
        self.simple = text.str.fullmatch(numbers.SIMPLE).to_numpy()
        codes, written = pd.factorize(text[~self.simple])
        tidied = pd.Series([tidy(own).replace("−", "-") for own in written.tolist()], dtype=str)
        same, words = pd.factorize(tidied)
        self.words = pd.Series(words, dtype=str)
        """Each text that is not plainly a number, once."""
        self.codes = np.full(len(text), _NO_WORD, np.min_scalar_type(-len(words) - 1))
        """Each cell's position in `words`."""
        if len(words):
            self.codes[~self.simple] = same[codes]
            text = text.where(self.simple, self.words.take(self.codes).array)
        self.text = text
        """Tidied, and empty where a number is stored."""
        self._values: dict[str, np.ndarray] = {}
        self._matches: dict[str, np.ndarray] = {}

    def spans(self) -> Iterator[tuple[str, slice]]:
        for k, name in enumerate(self.names):
            yield name, slice(k * self.rows, (k + 1) * self.rows)

    def values(self, mark: str) -> np.ndarray:
        """The numbers under that decimal mark, and NaN for all else."""
        if mark not in self._values:
            found = numbers.values_of(self.text, self.simple, mark)
            if self.stored is not None:
                found = np.where(np.isnan(found), self.stored, found)
            self._values[mark] = found
        return self._values[mark]

    def matches(self, pattern: str, span: slice) -> np.ndarray:
        """Which cells are words of that pattern."""
        if pattern not in self._matches:
            self._matches[pattern] = np.append(self.words.str.fullmatch(pattern), False)
        return np.take(self._matches[pattern], self.codes[span])

    def written(self, name: str, span: slice) -> np.ndarray:
        """As the file spells it."""
        if self.stored is not None:
            return np.asarray(self._frame[name].astype(str).to_numpy(object, na_value=""))
        codes, distinct = self._spellings
        return np.take(distinct, codes[span])

    @cached_property
    def _spellings(self) -> tuple[np.ndarray, np.ndarray]:
        codes, distinct = pd.factorize(self._written)
        return codes, distinct.to_numpy(object)

    @cached_property
    def word_array(self) -> np.ndarray:
        """`words` as Python's strings, and last an empty one for the cells that have none."""
        return np.array([*self.words.tolist(), ""], object)

    def census(self, span: slice) -> Census:
        simple = self.simple[span]
        bare = np.count_nonzero(simple)
        if self.stored is not None:
            bare += np.count_nonzero(~np.isnan(self.stored[span]))
        if bare == self.rows:
            return Census(self.rows, self.rows, self.rows)
        (looks, units), codes = self._looks, self.codes[span][~simple]
        *counts, dated, with_unit = map(int, looks[codes].sum(axis=0))
        filled, number_like, without_unit = (int(bare) + count for count in counts)
        found = Counter(sorted(filter(None, units[codes])) if with_unit else ())
        return Census(filled, number_like, without_unit, dated, found)

    @cached_property
    def _looks(self) -> tuple[np.ndarray, np.ndarray]:
        """For each word what `Census` counts, in the order of its fields, and the word's unit."""
        digits, units = numbers.quantities(self.words)
        filled = ~self.words.isin(MISSING_NUMBER)
        looks = (
            filled,
            self.words.str.fullmatch(numbers.NUMBER_LIKE),
            (digits != "") & (units == ""),
            dates.are_dates(self.words),
            units != "",
        )
        return np.column_stack([own & filled for own in looks]), units.to_numpy(object)


def blocks_of(frame: pd.DataFrame) -> list[Block]:
    """A long column is a block of its own."""
    width = max(1, _CELLS_AT_ONCE // max(1, len(frame)))
    by_kind: dict[tuple[bool, bool], list[int]] = {}
    for position, dtype in enumerate(frame.dtypes):
        by_kind.setdefault((dtype.kind in "fiu", dtype == "str"), []).append(position)
    return [
        Block(frame.iloc[:, positions[start : start + width]])
        for positions in by_kind.values()
        for start in range(0, len(positions), width)
    ]


def _end_to_end(frame: pd.DataFrame) -> tuple[pd.Series, np.ndarray | None]:
    """The cells' text, and the numbers that are stored as such."""
    dtype = frame.dtypes.iloc[0]
    if dtype.kind in "fiu":
        return pd.Series("", range(frame.size)), frame.astype(float).to_numpy().ravel("F")
    if dtype == "str":
        return pd.concat([own for _, own in frame.items()], ignore_index=True).fillna(""), None
    cells = pd.Series(frame.astype(object).to_numpy().ravel("F"), dtype=object)
    if pd.api.types.infer_dtype(cells) == "string":
        return cells.astype(str).fillna(""), None
    stored = cells.map(_stored_number).astype(float).to_numpy()
    return cells.mask(~np.isnan(stored) | cells.isna(), "").map(str).astype(str), stored


def _stored_number(cell: object) -> float:
    return (
        float(cell) if isinstance(cell, Real | Decimal) and not isinstance(cell, bool) else np.nan
    )
