"""Columns that only number the rows. A table is often sorted, so they give its labels away."""

import numpy as np

from floa_app.data.tables.titles import Title

_FEWEST_ROWS = 10
_IN_ORDER = 0.95  # of the steps from row to row
_LONGEST_CYCLE = 31  # so that hours and days, which also count and start again, stay inputs
_UNEVEN = 5.0  # the ratio of the steps in two quarters of a sorted measurement
_MISSED_TIES = 7.0  # a measurement lacks so many with a chance of e⁻⁷
_REPEATED = 0.02


def numbers_the_rows(values: np.ndarray, title: Title, sites: np.ndarray | None = None) -> bool:
    """Whether these whole numbers count up or down, or repeat too seldom to be measured.

    `sites` has each row's, since each site may count from 1.
    """
    count = len(values)
    if count < _FEWEST_ROWS or (title.is_a_property and not title.is_numbering):
        return False
    if sites is None:
        steps, gaps = np.diff(values), np.diff(np.sort(values))
    else:
        by_site = np.argsort(sites, kind="stable")
        within = np.diff(sites[by_site]) == 0
        apart = values[by_site] + sites[by_site] * (np.ptp(values) + 1)
        steps, gaps = np.diff(apart)[within], np.diff(np.sort(apart))[within]
    if 2 * len(gaps) < count:  # nearly every row is a site of its own
        return numbers_the_rows(values, title)
    ties = len(gaps) - int(np.count_nonzero(gaps))
    if title.is_numbering and ties <= _REPEATED * count:
        return True
    if (not ties or count - ties > _LONGEST_CYCLE) and _count_along(steps):
        return True
    return ties <= _REPEATED * count and _are_handed_out(gaps[gaps > 0], ties)


def _count_along(steps: np.ndarray) -> bool:
    """Whether they go one way at an even pace. A sorted measurement slows where it is dense."""
    if max(np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)) < _IN_ORDER * len(steps):
        return False
    onward = max(steps[steps > 0], -steps[steps < 0], key=len)
    paces = [np.median(quarter) for quarter in np.array_split(onward, 4)]
    return bool(max(paces) <= _UNEVEN * min(paces))


def _are_handed_out(gaps: np.ndarray, ties: int) -> bool:
    """Whether so many independent draws from their range would have had far more ties."""
    gaps = gaps / np.gcd.reduce(gaps.astype(np.int64))
    count = len(gaps) + 1
    # The median overlooks a few jumps, as between batches that start at 1000 and at 2000.
    room = min(gaps.sum() + 1, count * np.median(gaps) / np.log(2))
    expected = count + room * np.expm1(-count / room)
    return bool(room == count or expected >= _MISSED_TIES + 10 * ties)
