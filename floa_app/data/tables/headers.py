"""Which of a file's first rows is its header."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd

from floa_app.data.names import folded
from floa_app.support.errors import InputError, unknown

USUAL_LABELS = ("label", "target", "class")

Rows = Sequence[Sequence[object]]


def tidy(name: object) -> str:
    return "" if not isinstance(name, str) and pd.isna(name) else folded(str(name))


@dataclass(frozen=True)
class Header:
    """A header is known by naming some of these columns."""

    names: Sequence[str]
    kind: str = "label column"
    fewest: int = 2
    """Columns that it must have, so that a title is not taken for it."""

    @classmethod
    def with_label(cls, labels: Sequence[str]) -> "Header":
        return cls(labels or USUAL_LABELS)

    def row_in(self, rows: Rows) -> int | None:
        """The first that names one label, or the one that names most of other columns."""
        wanted, best, most = set(self.names), None, 0
        for position, row in enumerate(rows):
            named = {tidy(cell) for cell in row} - {""}
            if len(named) >= self.fewest and len(named & wanted) > most:
                best, most = position, len(named & wanted)
                if self.kind != "column" or most == len(wanted):
                    break
        return best

    def absent(self, rows: Rows) -> InputError:
        tidied = [[tidy(cell) for cell in row] for row in rows]
        widest = max(tidied, key=lambda row: sum(map(bool, row)), default=[])
        names = list(filter(None, widest))
        if len(names) < self.fewest:
            return InputError(
                "it is empty, or has no columns separated by commas, semicolons or tabs"
            )
        if _holds_values(widest, tidied[tidied.index(widest) + 1 :]):
            return InputError(
                f"it seems to have no header: no row names the {self.kind} {self.names[0]!r}, "
                f"and the first has {', '.join(names)}"
            )
        if self.kind == "column":
            return InputError(f"it lacks the columns {', '.join(map(repr, self.names))}")
        return missing_label(self.names, names)


def missing_label(labels: Sequence[str], columns: Iterable[str]) -> InputError:
    if labels == USUAL_LABELS:
        return InputError(f"set label to the column to predict, one of: {', '.join(columns)}")
    return unknown("label column", labels[0], columns)


def _holds_values(row: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """A header may have numbers, such as years, but its words do not come again below it."""
    numbers = pd.to_numeric(pd.Series(row).str.replace(",", "."), errors="coerce").notna()
    words = [k for k, cell in enumerate(row) if cell and not numbers[k]]
    again = any(own[k : k + 1] == [row[k]] for k in words for own in below)
    return bool(numbers.any()) and (again or not words)
