"""Take out the inputs that training says nothing about, and the names of rare categories.

A weight whose input never varied keeps its random start, so any later value would move the output.
A rare category sets no input, like one that training lacks. That pools them all, under no name.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from floa_app.data.names import listed
from floa_app.data.tables.columns import Column
from floa_app.data.tables.encoding import TableEncoding
from floa_app.data.tables.stack import Stack

FEWEST_ROWS = 5
MOST_CATEGORIES = 1000

_ROUNDING = 1e-13  # of a number's size: 0.1 + 0.2 is not 0.3
_STILL = 0.1  # the range of a sine or a cosine


@dataclass(frozen=True)
class Pruning:
    stack: Stack
    rows: np.ndarray
    """Those that train."""
    groups: np.ndarray | None

    def of(self, encoding: TableEncoding) -> TableEncoding:
        pruned = {column.name: self._pruned(column) for column in encoding.features}
        features = [column for column in pruned.values() if column]
        if constant := [name for name, column in pruned.items() if not column]:
            self.stack.warnings.append(
                "Left out as empty, constant or without a common value in training: "
                f"{listed(constant)}."
            )
        return encoding.model_copy(update={"features": features})

    def common_categories(self, column: Column) -> set[str]:
        """Those of five training rows or more, which must not all be of one or two people."""
        found = self.stack.categories(column.name, bool(column.as_written))[self.rows]
        counts = Counter(found)
        common = {own for own, n in counts.most_common(MOST_CATEGORIES) if n >= FEWEST_ROWS}
        if self.groups is None:
            return common
        groups = self.groups[self.rows].tolist()
        holders, count = (
            Counter(own for own, _ in {*zip(found, groups, strict=True)}),
            len({*groups}),
        )
        # Among a few groups, even a sex is that of only two or three.
        fewest = min(count, FEWEST_ROWS, max(2, count // 10))
        return {own for own in common if holders[own] >= fewest}

    def _pruned(self, column: Column) -> Column | None:
        if column.text:
            return column
        if column.categories is not None:
            return self._pooled(column, column.categories)
        values = self.stack.joined(column.values)[self.rows]
        filled = values[~np.isnan(values)]
        if not len(filled) or filled.max() - filled.min() <= _ROUNDING * abs(filled[0]):
            return None
        moving = [k for k, wave in enumerate(column.all_waves(filled)) if np.ptp(wave) > _STILL]
        return (
            column
            if 1 + len(moving) == column.width
            else column.model_copy(update={"waves": moving})
        )

    def _pooled(self, column: Column, categories: list[str]) -> Column | None:
        common = self.common_categories(column)
        if len(categories) == 1 or not common:
            return None
        if len(common) == len(categories):
            return column
        pairs = zip(categories, column.shown_categories, strict=True)
        kept = {category: shown for category, shown in pairs if category in common}
        update = {"categories": [*kept], "spellings": [*kept.values()], "pooled": True}
        return column.model_copy(update=update)
