"""One column's counts at one site, in the forms in which sites are compared."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from floa_app.data.survey.answer import Counts

ENOUGH = 20
"""Values, for a site's column to be compared."""

_POINTS = 200
_SPARSE = 0.5
_CODED, _MOST_CODES = 0.8, 30


@dataclass(frozen=True)
class Spread:
    """How a column's values are spread."""

    counts: Counts

    @cached_property
    def filled(self) -> int:
        """How many values it tells of."""
        return self.counts.filled

    def values(self, count: int) -> np.ndarray:
        """So many rising numbers with its distribution."""
        if not (cells := np.array([own for own in self.counts.cells if own[2]])).size:
            return np.zeros(0)
        low, high, sizes = cells.T
        ranks, ends = (np.arange(count) + 0.5) / count * sizes.sum(), sizes.cumsum()
        at = np.searchsorted(ends, ranks)
        found = high[at] - (high - low)[at] * (ends[at] - ranks) / sizes[at]
        return np.sort(
            np.floor(found).clip(min=np.ceil(low[at])) if self.counts.is_whole else found
        )

    @cached_property
    def points(self) -> np.ndarray:
        """Its quantiles."""
        return self.values(_POINTS)

    @cached_property
    def exact(self) -> dict[float, float]:
        """The share of each number that was counted by itself."""
        alone = (
            (low if low == high else float(np.ceil(low)), count)
            for low, high, count in self.counts.cells
            if count and (low == high or (self.counts.is_whole and high - low <= 1))
        )
        return {value: count / self.filled for value, count in alone}

    @cached_property
    def shares(self) -> dict[str, float]:
        """Of each category, or of each number if a few make up the column. Otherwise empty."""
        if self.counts.kind == "category":
            return {own: n / self.filled for own, n in self.counts.categories.items() if n}
        # Beside the commonest, since most amounts in a column of gains are 0.
        commonest, whole = max(self.exact.values(), default=0), sum(self.exact.values())
        is_coded = whole - commonest >= _CODED * (1 - commonest) and len(self.exact) <= _MOST_CODES
        return {f"{own:.15g}": share for own, share in self.exact.items()} if is_coded else {}

    def distance(self, other: "Spread") -> float:
        """From 0 to 1: Kolmogorov's for numbers, and the total variation for categories."""
        if self.counts.kind != other.counts.kind or not (self.filled and other.filled):
            return 1.0
        if not (len(self.points) and len(other.points)):
            return 1 - sum(min(own, other.shares.get(name, 0)) for name, own in self.shares.items())
        is_sparse = len(self._amounts) and len(other._amounts)
        pair = [own._amounts if is_sparse else own.points for own in (self, other)]
        first, second = (np.searchsorted(own, np.concatenate(pair), "right") for own in pair)
        return float(np.abs(first - second).max() / _POINTS)

    @cached_property
    def _amounts(self) -> np.ndarray:
        """If most values are 0, the quantiles of the others, which tell such columns apart."""
        if self.shares or self.exact.get(0, 0) < _SPARSE:
            return np.zeros(0)
        cells = [own for own in self.counts.cells if own[:2] != (0, 0)]
        rest = Spread(self.counts.model_copy(update={"cells": cells}))
        return rest.points if rest.filled >= ENOUGH else np.zeros(0)

    def __str__(self) -> str:
        """Its usual values, for a person."""
        if self.counts.kind == "identifier":
            return "ids"
        if self.shares:
            name = max(self.shares, key=self.shares.__getitem__)
            return f"{self.counts.spellings.get(name, name)[:16]} ({self.shares[name]:.0%})"
        if not len(self.points):
            return "empty" if self.counts.missing else "rare values"
        quartiles = np.quantile(self.points, [0.25, 0.75])
        if self.counts.kind == "date":
            days = quartiles.clip(-7e5, 2e6).astype("datetime64[D]")
            return " to ".join(np.datetime_as_string(days, "M"))
        unit = "characters" if self.counts.kind == "text" else self.counts.unit
        return f"{' to '.join(map(roughly, quartiles))} {unit}".strip()


def roughly(value: float) -> str:
    """With three digits."""
    return f"{float(f'{value:.3g}'):,g}"
