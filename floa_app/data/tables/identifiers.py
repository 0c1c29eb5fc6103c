"""Columns that identify people: names, ids and e-mail addresses.

A model that sees them learns each person's label by heart, and stores their names. The evidence is
the column's name, the form of its values, and whether the label goes with the value.
"""

import re
from collections import Counter
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np
import pandas as pd

from floa_app.data.tables.row_numbers import numbers_the_rows
from floa_app.data.tables.titles import Title

_FEW, _SOME, _MANY = 3, 10, 20  # different values
_LARGEST_SHARE = 0.2  # of the rows, for one person
_MOST_VISITS = 20  # rows for each value, on average, unless more speaks for people
_RARE_ROWS = 5
_NEARLY_ALL = 0.9
_SAMPLED_VALUES = 200
_SAMPLED_ROWS = 20_000
_SURE = 5.0  # standard deviations; a wide table has thousands of columns to be wrong about
_LATEST_YEAR = 2100

_EMAIL = re.compile(r"[^@]+@[^@ ]+\.[^@ ]+")
_NAME = re.compile(r"[^\W\d_]+(?:[-'’.]+[^\W\d_]+)*(?:[.,]* [^\W\d_]+(?:[-'’.]+[^\W\d_]+)*){1,4}")
_LONG_CODE = re.compile(r"(?=.*\d)[-+()\w ]{8,}")


class Clue(IntEnum):
    """Why a column is taken for people, from the weakest reason to the strongest."""

    NONE = 0
    RARE_VALUES = 1
    FORM = 2
    LABEL = 3
    PART_OF_A_NAME = 4
    NAME = 5


@dataclass(frozen=True)
class Outcomes:
    """Each row's label: its class's number, or for a regression its rank from 0 to 1."""

    values: np.ndarray
    are_classes: bool

    @cached_property
    def _shuffled(self) -> np.ndarray:
        """In a table that is sorted by its label, neighbours agree whatever else they hold."""
        return np.random.RandomState(0).permutation(len(self.values))

    def differences(self, keys: np.ndarray) -> "Differences":
        """`keys` has a number for each row, or NaN."""
        is_long = len(keys) > _SAMPLED_ROWS
        highest = np.nanquantile(keys, _SAMPLED_ROWS / len(keys)) if is_long else np.inf
        rows = self._shuffled[(keys <= highest)[self._shuffled]]
        in_order = rows[keys[rows].argsort(kind="stable")]
        same, steps = keys[in_order[1:]] == keys[in_order[:-1]], self._steps(in_order)
        overall = float(self._steps(rows).sum()) / max(1, len(steps))
        return Differences(steps[same], steps[~same], overall)

    def _steps(self, rows: np.ndarray) -> np.ndarray:
        later, earlier = self.values[rows[1:]], self.values[rows[:-1]]
        return np.asarray(later != earlier if self.are_classes else np.abs(later - earlier))


@dataclass(frozen=True)
class Differences:
    """How far the labels of two rows differ."""

    within: np.ndarray
    """For pairs with one value."""
    between: np.ndarray
    """For pairs with neighbouring values."""
    overall: float
    """For any two rows, on average."""

    def follow_the_value(self, share: float = 0.5) -> bool:
        """Whether rows of one value differ by at most that share of the usual, beyond chance."""
        expected, found = self.overall * len(self.within), float(self.within.sum())
        deviation = np.sqrt(expected * (1 - self.overall))
        return bool(found <= share * expected and expected - found > _SURE * deviation)

    @property
    def ignore_the_order(self) -> bool:
        """Whether the next value says nothing about the label, as it would of a measurement."""
        return bool(
            len(self.between)
            and self.between.mean() >= max(0.6 * self.overall, 2 * self.within.mean())
        )


def clue_in_title(title: Title, distinct: int) -> Clue:
    if title.is_part_of_a_name and distinct >= _FEW:
        return Clue.PART_OF_A_NAME
    fewest = _FEW if title.names_people else _SOME if title.may_name_people else np.inf
    return Clue.NAME if distinct >= fewest else Clue.NONE


def may_be_people(texts: np.ndarray, title: Title) -> bool:
    """A quick look, which spares most columns of categories a closer one."""
    distinct = set(texts.tolist())
    has_title = clue_in_title(title, len(distinct))
    return bool(has_title) or len(distinct) >= _SOME or any("@" in own for own in distinct)


def clue_in_texts(texts: np.ndarray, title: Title, outcomes: Outcomes | None) -> Clue:
    """`texts` are empty where they name nobody."""
    codes, distinct = pd.factorize(pd.Series(texts, dtype=object).mask(texts == "").to_numpy())
    if len(distinct) < _FEW:
        return Clue.NONE
    sample, counts = distinct[:_SAMPLED_VALUES], np.bincount(codes[codes >= 0])
    if found := clue_in_title(title, len(distinct)):
        return found
    if _mostly(_EMAIL, sample):
        return Clue.NAME
    if title.is_a_property or not _are_spread_thin(counts, _SOME):
        return Clue.NONE
    has_form = _mostly(_NAME, sample) or _mostly(_LONG_CODE, sample) or _are_serial(sample)
    are_visits = len(distinct) >= _MANY and counts.mean() <= _MOST_VISITS
    if outcomes and (has_form or are_visits):
        differences = outcomes.differences(np.where(codes < 0, np.nan, codes))
        if differences.follow_the_value(0.5 if has_form else 0.1):
            return Clue.LABEL
    if has_form and are_visits:
        return Clue.FORM
    are_rare = counts[counts < _RARE_ROWS].sum() >= _NEARLY_ALL * counts.sum()
    return Clue.RARE_VALUES if are_rare else Clue.NONE


def clue_in_numbers(values: np.ndarray, title: Title, outcomes: Outcomes | None) -> Clue:
    """`values` are whole numbers or NaN. Those that never repeat may be row numbers instead."""
    filled = values[~np.isnan(values)]
    in_order = np.sort(filled)
    (ends,) = np.concatenate([[True], in_order[1:] != in_order[:-1], [True]]).nonzero()
    distinct, counts = in_order[ends[:-1]], ends[1:] - ends[:-1]
    if found := clue_in_title(title, len(distinct)):
        return found
    fewest, repeat = _SOME if title.is_numbering else _MANY, len(filled) >= 1.5 * len(distinct)
    if title.is_a_property or not repeat or not _are_spread_thin(counts, fewest):
        return Clue.NONE
    if outcomes and (differences := outcomes.differences(values)).follow_the_value():
        if differences.ignore_the_order or title.is_numbering:
            return Clue.LABEL
        if outcomes.are_classes and _number_runs_of_rows(filled, counts, title):
            return Clue.LABEL
    return Clue.FORM if title.words == "id" or _are_long_ids(distinct) else Clue.NONE


def _are_spread_thin(counts: np.ndarray, fewest: int) -> bool:
    return len(counts) >= fewest and bool(counts.max() <= _LARGEST_SHARE * counts.sum())


def _mostly(pattern: re.Pattern[str], sample: np.ndarray) -> bool:
    return sum(bool(pattern.fullmatch(own)) for own in sample) >= _NEARLY_ALL * len(sample)


def _are_serial(sample: np.ndarray) -> bool:
    """Whether they differ only in their digits, as P-17 and P-204 do."""
    ((form, count),) = Counter(re.sub(r"\d+", "0", own) for own in sample).most_common(1)
    return count >= _NEARLY_ALL * len(sample) and "0" in form and any(map(str.isalpha, form))


def _number_runs_of_rows(values: np.ndarray, counts: np.ndarray, title: Title) -> bool:
    """As in 1, 1, 1, 2, 2, 2. A sorted measurement starts anywhere, and its runs differ."""
    firsts = values[np.r_[True, np.diff(values) != 0]]
    starts_as_ids = values.min() in (0, 1) or values.min() > _LATEST_YEAR
    return (
        len(firsts) == len(counts)
        and (starts_as_ids or bool(np.ptp(counts) == 0))
        and numbers_the_rows(firsts, title)
    )


def _are_long_ids(distinct: np.ndarray) -> bool:
    """Six digits or more, not rounded, and too far apart to repeat by chance."""
    low, high = distinct[0], distinct[-1]
    are_sparse = low >= 100_000 and high < 10 * low and high - low > 1000 * len(distinct)
    return bool(are_sparse and np.mean(distinct % 5 == 0) < 0.5)
