"""Counts that give no single value away, on a grid that all sites share.

The grid is that of floating-point numbers: halves of halves of each power of two. It needs no
agreement, and nobody can choose a finer one to single a value out.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from floa_app.data.survey.answer import LONGEST_NAME, MOST_CATEGORIES, MOST_CELLS, Cell
from strategies.private.keystream import Keystream

FEWEST = 5
FEW_VALUES = 30
"""A column with no more may hold codes, so each common one is counted."""

_COMMON = 0.02  # of a column's values
_CELLS = 32  # about so many, where the rows allow
_NEGLIGIBLE = 0.1
_BITS, _OCTAVE, _QUARTER = 32, 23, 21  # a cell of so many bits spans a power of two, or a quarter
_SENTINEL = re.compile(r"-?9{2,}(\.9+)?|-9|-1|0|99+[78]|7{3,}|8{3,}")


def is_sentinel(value: float) -> bool:
    """Whether people write this number for a missing one."""
    return bool(_SENTINEL.fullmatch(f"{value:.15g}"))


class Counting:
    """Rounds each count to a multiple of five, and leaves out all that is rarer."""

    def count(self, count: int) -> int:
        """What is told of so many rows."""
        return FEWEST * round(count / FEWEST) if count >= FEWEST else 0

    def categories(self, values: Iterable[str]) -> dict[str, int]:
        """The common ones, in the order of their names."""
        told = {
            own: self.count(n) for own, n in Counter(values).items() if len(own) <= LONGEST_NAME
        }
        return dict(sorted((+Counter(told)).most_common(MOST_CATEGORIES)))

    def cells(self, values: np.ndarray) -> list[Cell]:
        """Each common value, and the others in cells as narrow as their number allows."""
        distinct, counts = np.unique(values, return_counts=True)
        is_told = counts >= FEWEST
        if len(distinct) > FEW_VALUES:
            are_sentinels = np.array([is_sentinel(own) for own in distinct[is_told]], bool)
            is_told[is_told] = are_sentinels | (counts[is_told] >= _COMMON * len(values))
        exact = zip(distinct[is_told].tolist(), counts[is_told].tolist(), strict=True)
        places = np.sort(_places(values[~np.isin(values, distinct[is_told])]))
        found = [
            *((own, own, n) for own, n in exact),
            *_halved(places, 0, _BITS, len(values) / _CELLS),
        ]
        return sorted((low, high, self.count(n)) for low, high, n in found[:MOST_CELLS])


@dataclass
class NoisyCounting(Counting):
    """Under differential privacy: fixed cells, Gaussian noise, and a threshold.

    Attributes:
        deviation: Of the noise on each count.
        chance: That a category or a cell of one row is told.
        draws: Its secret source.
    """

    deviation: float
    chance: float
    draws: Keystream

    def count(self, count: int) -> int:
        noisy = count + self.deviation * float(self.draws.normal(1, torch.device("cpu")))
        threshold = 1 + self.deviation * math.sqrt(-2 * math.log(self.chance))
        return super().count(round(noisy)) if count and noisy > threshold else 0

    def cells(self, values: np.ndarray) -> list[Cell]:
        starts = Counter((_places(values[values != 0]) >> _QUARTER << _QUARTER).tolist())
        found = [_cell(start, _QUARTER, self.count(n)) for start, n in starts.items()]
        found.append((0.0, 0.0, self.count(int((values == 0).sum()))))
        return sorted(
            sorted((own for own in found if own[2]), key=lambda own: -own[2])[:MOST_CELLS]
        )


def _halved(places: np.ndarray, start: int, bits: int, enough: float) -> Iterator[Cell]:
    """The cells of the sorted `places`, which lie in the 2^`bits` from `start` on."""
    if len(places) < FEWEST:
        return
    if bits:
        middle = start + (1 << bits - 1)
        lower, upper = np.split(places, [np.searchsorted(places, middle)])
        fewer = min(len(lower), len(upper))
        can_split = fewer >= FEWEST and len(places) > enough
        if bits > _OCTAVE or can_split or fewer < min(FEWEST, _NEGLIGIBLE * len(places)):
            yield from _halved(lower, start, bits - 1, enough)
            yield from _halved(upper, middle, bits - 1, enough)
            return
    yield _cell(start, bits, len(places))


def _places(values: np.ndarray) -> np.ndarray:
    """Each value's rank among all float32 numbers."""
    bits = (values.astype(np.float32) + np.float32(0)).view(np.int32).astype(np.int64)
    return np.where(bits < 0, -1 - bits, bits + (1 << 31))


def _cell(start: int, bits: int, count: int) -> Cell:
    places = np.array([start, start + (1 << bits)])
    patterns = np.where(places < 1 << 31, -1 - places, places - (1 << 31)).astype(np.int32)
    low, high = np.nan_to_num(patterns.view(np.float32)).tolist()
    return low, high, count
