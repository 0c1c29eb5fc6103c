"""From one file's cells to numbers, dates or categories."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from floa_app.data.tables import dates, numbers
from floa_app.data.tables.blocks import MISSING, MISSING_NUMBER, Block, Census, blocks_of
from floa_app.data.tables.files import Sheet
from floa_app.data.tables.numbers import Votes
from floa_app.support.errors import InputError

_LARGEST = float(np.finfo(np.float32).max)
_DOUBTFUL_MARK = 'may have a decimal or a thousands mark; set decimal to "." or ","'


def any_of(words: Iterable[str]) -> str:
    """A pattern for `Cells.matches`."""
    return f"(?:{'|'.join(map(re.escape, words))})"


_NO_NUMBER = any_of(MISSING_NUMBER)


@dataclass(frozen=True)
class Conventions:
    """What settles doubt about a file. Each is empty to tell it from the cells."""

    decimal: str = ""
    date_order: str = ""
    not_missing: Collection[str] = ()


@dataclass
class Cells:
    """Reads a table's columns as arrays. A value that is missing is NaN, or empty text."""

    table: Sheet
    conventions: Conventions = field(default_factory=Conventions)
    _censuses: dict[str, Census] = field(default_factory=dict)
    _categories: dict[tuple[str, bool], np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.table.frame)

    def text(self, name: str) -> pd.Series:
        """Tidied, and empty where a workbook or a Parquet file holds a number."""
        block, span = self._places[name]
        return block.text.iloc[span]

    def written(self, name: str) -> np.ndarray:
        """As the file spells it."""
        block, span = self._places[name]
        return block.written(name, span)

    def stores_numbers(self, name: str) -> bool:
        return self._places[name][0].stored is not None

    def matches(self, name: str, pattern: str) -> np.ndarray:
        """Which cells have a tidied text of that pattern, and are not plainly numbers."""
        block, span = self._places[name]
        return block.matches(pattern, span)

    def census(self, name: str) -> Census:
        if name not in self._censuses:
            block, span = self._places[name]
            self._censuses[name] = block.census(span)
        return self._censuses[name]

    def categories(self, name: str, as_written: bool = False) -> np.ndarray:
        """Text in one spelling, with 1.0 as 1 and no full stop. `as_written` keeps 1.10 and 01."""
        if (name, as_written) not in self._categories:
            self._categories[name, as_written] = (
                self._as_written(name) if as_written else self._spelt(name)
            )
        return self._categories[name, as_written]

    def values(self, name: str) -> np.ndarray:
        """NaN for all that is no number."""
        block, span = self._places[name]
        return block.values(self._mark)[span]

    def numbers(self, name: str, unit: str | None = None) -> np.ndarray:
        values, problem = self.values(name), "is not a usable number"
        if unit:
            values = np.where(np.isnan(values), self._quantities(name, unit), values)
            problem = f"is not a number of {unit!r}"
        self._require_read(name, np.abs(values) <= _LARGEST, problem)
        return values

    def days(self, name: str, usual_order: str | None = None) -> np.ndarray:
        text = self.text(name)
        order = dates.order_shown(text) or self.conventions.date_order or usual_order or ""
        if not order and (doubtful := dates.depend_on_order(text).to_numpy()).any():
            advice = "set date-order to day-first or month-first"
            raise self.fault(doubtful, name, f"may have the day or the month first; {advice}")
        days = np.asarray(dates.days_of(text, order), float)
        self._require_read(name, ~np.isnan(days), "is not a date like the others")
        return days

    def fault(self, where: np.ndarray, name: str, problem: str) -> InputError:
        """Names the file, the row and the text of the first of these cells."""
        row = self.table.frame.index[where.argmax()]
        value = str(self.table.frame.at[row, name])[:60]
        return InputError(f"{self.table.path}, row {row}, column {name!r}: {value!r} {problem}")

    def _spelt(self, name: str) -> np.ndarray:
        block, span = self._places[name]
        missing = set(MISSING).difference(self.conventions.not_missing)
        present, codes = np.unique(block.codes[span], return_inverse=True)
        words = ["" if own in missing else own.rstrip(".") for own in block.word_array[present]]
        spelt, values = np.array(words, object)[codes], self.values(name)
        if (are_numbers := ~np.isnan(values)).any():
            codes, distinct = pd.factorize(values[are_numbers])
            spelt[are_numbers] = np.array([f"{own:.15g}" for own in distinct], object)[codes]
        return np.asarray(spelt)

    def _as_written(self, name: str) -> np.ndarray:
        if np.isnan(self.values(name)).all():
            return self.categories(name)
        codes, distinct = pd.factorize(self.text(name))
        written = numbers.plain(pd.Series(distinct, dtype=str), self._mark)
        written = written.str.replace(r"^\+|\.0*$", "", regex=True)
        found = written.to_numpy(object)[codes]
        return np.where(written.notna().to_numpy()[codes], found, self.categories(name))

    def _quantities(self, name: str, unit: str) -> np.ndarray:
        """Such a column is text to a spreadsheet, which leaves its marks as they were typed."""
        digits, units = numbers.quantities(self.text(name))
        digits = digits.where(units == unit, "").reset_index(drop=True)
        votes, doubtful = numbers.votes_in(digits, self._has_semicolons)
        if not self.conventions.decimal and not votes.mark:
            votes = self._votes
            if not votes.mark and len(doubtful):
                raise self.fault(digits.index == doubtful.index[0], name, _DOUBTFUL_MARK)
        mark = self.conventions.decimal or votes.mark or "."
        return np.asarray(numbers.plain(digits, mark).astype(float))

    def _require_read(self, name: str, are_read: np.ndarray, problem: str) -> None:
        if are_read.all():
            return
        wrong = ~are_read & ~(np.isnan(self.values(name)) & self.matches(name, _NO_NUMBER))
        if wrong.any():
            advice = "mend it, or list the column in categorical-columns"
            raise self.fault(wrong, name, f"{problem}; {advice}")

    @cached_property
    def _blocks(self) -> list[Block]:
        return blocks_of(self.table.frame)

    @cached_property
    def _places(self) -> dict[str, tuple[Block, slice]]:
        return {name: (block, span) for block in self._blocks for name, span in block.spans()}

    @property
    def _has_semicolons(self) -> bool:
        return self.table.delimiter == ";"

    @cached_property
    def _mark(self) -> str:
        return self.conventions.decimal or self._decided_mark()

    def _decided_mark(self) -> str:
        """The decimal mark that fits more cells. 1,234 fits both, so it alone decides nothing."""
        texts = (block.text for block in self._blocks)
        if not self._has_semicolons and not any(map(numbers.could_have_decimal_commas, texts)):
            return "."
        for block in self._blocks if not self._votes.mark else ():
            if len(doubtful := numbers.votes_in(block.text, self._has_semicolons)[1]):
                column, row = divmod(doubtful.index[0], len(self))
                raise self.fault(np.arange(len(self)) == row, block.names[column], _DOUBTFUL_MARK)
        return self._votes.mark or "."

    @cached_property
    def _votes(self) -> Votes:
        each = (numbers.votes_in(block.text, self._has_semicolons)[0] for block in self._blocks)
        return sum(each, Votes())
