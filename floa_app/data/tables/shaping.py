"""Shape a table's inputs for `tabular` and `linear`: centred, with missing values flagged.

For `tabular` each number is also cut into linear pieces at its quantiles (Gorishniy et al., 2022),
so that one layer can learn steps and bends, as trees do.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from floa_app.data.tables.columns import Column
from floa_app.data.tables.encoding import TableEncoding
from floa_app.data.tables.pruning import FEWEST_ROWS
from floa_app.data.tables.stack import Stack

_QUANTILES = 32
_ROWS_A_PIECE = 10
_MOST_PIECES, _MOST_CELLS = 2048, 1 << 27  # of all columns together
_SPAN = 3.0  # the distance between the pieces of a column's least and greatest value


@dataclass(frozen=True)
class Shaping:
    """Fits the shape on the `rows` that train. `groups` has each row's person, if there are any."""

    stack: Stack
    rows: np.ndarray
    groups: np.ndarray | None

    def of(self, encoding: TableEncoding, model: Literal["tabular", "linear"]) -> TableEncoding:
        numbers = max(1, sum(own.categories is None for own in encoding.features))
        room = min(_MOST_PIECES, _MOST_CELLS // len(self.rows)) // numbers
        pieces = min(_QUANTILES, room, len(self.rows) // _ROWS_A_PIECE) if model == "tabular" else 0
        features = [
            self._numbers(own, pieces)
            if own.categories is None
            else own.model_copy(update={"centres": _rounded(self._shares(own))})
            for own in encoding.features
        ]
        targets = [
            own.model_copy(update={"shares": [float(f"{s:.2g}") for s in self._shares(own)]})
            if own.categories
            else own
            for own in encoding.targets
        ]
        return encoding.model_copy(
            update={"features": features, "targets": targets, "made_for": model}
        )

    def _shares(self, column: Column) -> np.ndarray:
        """Of each category. None is 0, though all of a class's rows may be for testing."""
        codes = self.stack.joined(column.codes)[self.rows]
        return np.bincount(codes[codes >= 0], minlength=column.width).clip(min=1) / len(codes)

    def _numbers(self, column: Column, pieces: int) -> Column:
        values = self.stack.joined(column.values)[self.rows]
        knots = knots_of(values[self._one_each], pieces) if pieces > 1 else []
        is_cut, missing = len(knots) > 2, np.isnan(values)
        shaped = column.model_copy(
            update={
                "knots": knots if is_cut else None,
                "height": round(_SPAN / math.sqrt(len(knots) - 1), 3) if is_cut else None,
                "flags_missing": bool(missing.sum() >= FEWEST_ROWS) or None,
            }
        )
        if shaped.width > 1:
            shaped.centres = _rounded(np.nanmean(shaped.uncentred(values), axis=0))
        return shaped

    @cached_property
    def _one_each(self) -> np.ndarray | slice:
        """One row of each person, whose many visits would otherwise make their value common."""
        if self.groups is None:
            return slice(None)
        return np.unique(self.groups[self.rows], return_index=True)[1]


def knots_of(values: np.ndarray, count: int) -> list[float]:
    """Rising values near `count` quantiles, and near as many quantiles of the common values.

    Each is the roundest number within five neighbouring values, so it gives none of them away.
    The common values matter where nearly all rows have one, as 0 in a column of gains.
    """
    ordered = np.sort(values[~np.isnan(values)])
    if len(ordered) < FEWEST_ROWS:
        return []
    starts = np.linspace(0, len(ordered) - FEWEST_ROWS, count + 1).round().astype(int)
    knots = {_roundest(ordered[k], ordered[k + FEWEST_ROWS - 1]) for k in starts}
    distinct, counts = np.unique(ordered, return_counts=True)
    if len(knots) <= count // 2 and len(common := distinct[counts >= FEWEST_ROWS]):
        knots |= {*np.quantile(common, np.linspace(0, 1, count + 1), method="nearest").tolist()}
    return sorted(knots)


def _roundest(low: float, high: float) -> float:
    """The number from `low` to `high` with the fewest digits."""
    if low <= 0 <= high:
        return 0.0
    for digits in range(17):
        if low <= (found := float(f"{(low + high) / 2:.{digits}e}")) <= high:
            return found
    return float(low)


def _rounded(means: np.ndarray) -> list[float]:
    return [round(float(own), 2) + 0.0 for own in means]
