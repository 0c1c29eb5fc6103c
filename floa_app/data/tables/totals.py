"""Rows that sum up other rows, as a spreadsheet adds them. They are no examples."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from floa_app.data.tables.cells import Cells

_WORD = r"(?:(?:sub-?)?totals?|sum|summe|gesamt|totale|totaal|somme|average|mean)"
_WORDS = rf"(?:.* )?{_WORD}(?:[:.]| .*)?"
_MOST_ROWS = 1000
_CELLS_AT_ONCE = 200_000
_FEWEST_SUMMED = 5  # for a row that no word marks


def total_rows(cells: Cells) -> pd.Index:
    """A word such as Total is not enough, as it may be a category: the numbers must agree."""
    index = cells.table.frame.index
    names = cells.table.frame.columns.tolist()
    numeric = [n for n in names if 2 * np.count_nonzero(np.isnan(cells.values(n))) < len(cells)]
    marked = np.zeros(len(cells), bool)
    for name in names:
        own = cells.matches(name, _WORDS)
        if own.any() and (name in numeric or own.sum() <= _MOST_ROWS):
            marked |= own * _are_totals(cells, numeric, own, lenient=name in numeric)
    if not marked[-1] and len(cells) > _FEWEST_SUMMED:
        marked[-1] = _is_unmarked_total(cells, numeric, marked)
    return index[marked]


def without_totals(cells: Cells) -> tuple[Cells, list[str]]:
    """With a warning that names the rows."""
    if not len(rows := total_rows(cells)) or len(rows) == len(cells):
        return cells, []
    table = cells.table
    more = f", and so are {len(rows) - 1} more such rows" if len(rows) > 1 else ""
    # Only the word itself, since the rest of its cell may be a name.
    word = re.search(rf"\b{_WORD}\b", " ".join(map(str, table.frame.loc[rows[0]])), re.IGNORECASE)
    named = f" ({word[0]!r})" if word else ""
    warning = f"{table.path}, row {rows[0]}{named} sums up other rows, so it is left out{more}."
    return Cells(table.with_frame(table.frame.drop(rows)), cells.conventions), [warning]


def _are_totals(cells: Cells, numeric: Sequence[str], marked: np.ndarray, lenient: bool) -> bool:
    """Whether in each marked row most numbers are the sum or the mean of all rows or of a block.

    In a column of numbers the word cannot be a category, so one such number is enough.
    """
    rows = np.flatnonzero(marked)
    agree, filled = np.zeros(len(rows)), np.zeros(len(rows))
    step = max(1, _CELLS_AT_ONCE // len(cells))
    for start in range(0, len(numeric), step):
        values = np.column_stack([cells.values(name) for name in numeric[start : start + step]])
        own, others = values[rows], pd.DataFrame(np.where(marked[:, None], np.nan, values))
        blocks, above = others.groupby(marked.cumsum()), range(len(rows))
        sums = others.sum(), blocks.sum().reindex(above)
        means = others.mean(), blocks.mean().reindex(above)
        fits = [np.isclose(own, total.to_numpy(), rtol=1e-3, atol=0) for total in sums]
        fits += [np.isclose(own, mean.to_numpy(), rtol=5e-3, atol=0) for mean in means]
        agree += (np.any(fits, axis=0) & (own != 0)).sum(axis=1)
        filled += (np.abs(own) > 0).sum(axis=1)
    return bool(((agree > 0) & (lenient | (2 * agree >= filled))).all())


def _is_unmarked_total(cells: Cells, numeric: Sequence[str], marked: np.ndarray) -> bool:
    """Whether all of the last row's numbers are sums, one of them of many rows."""
    convincing = False
    for name in numeric:
        values = cells.values(name)[~marked]
        if not np.isnan(values[-1]):
            if not np.isclose(values[-1], np.nansum(values[:-1]), rtol=1e-9, atol=0):
                return False
            convincing |= (values[:-1] > 0).sum() >= _FEWEST_SUMMED and not (values < 0).any()
    return bool(convincing)
