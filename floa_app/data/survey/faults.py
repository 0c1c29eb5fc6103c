"""What looks wrong with one site's column, beside the same column at the other sites.

A site that is only different is no fault. So each check asks that the others agree with each
other far better than with this site. That takes three sites, but for a sentinel.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from statistics import median

import numpy as np

from floa_app.data.names import listed
from floa_app.data.survey.counting import is_sentinel
from floa_app.data.survey.spread import ENOUGH, Spread, roughly

_KINDS = {"number": "numbers", "date": "dates", "category": "words", "text": "texts"}
_FACTOR, _TIMES_THE_OTHERS = 1.7, 1.5
_LIKE_SHAPES, _NO_POPULATION = 2.0, 10.0  # factors
_SURELY_SEEN = 15  # rows that a site would have of a category, at another's share
_LIKE_SHARES = 4.0
_STRANGE, _USUALLY_STRANGE = 0.5, 0.1  # shares of values that no other site has
_FAR, _NOTABLE, _EXPECTED = 3.5, 0.005, 8  # deviations; a share; rows
_QUARTILES_APART = 1.35  # standard deviations


def fault_in(own: Spread, others: Sequence[Spread]) -> str:
    """What is wrong, in words that follow the column's name. Empty if nothing is."""
    others = [other for other in others if other.filled >= ENOUGH]
    if not own.filled:
        return ""
    if len(others) >= 2 and (found := _other_kind(own, others)):
        return found
    alike = [other for other in others if other.counts.kind == own.counts.kind]
    checks = [_sentinel, _other_codes, _other_unit] if len(alike) >= 2 else [_sentinel]
    return next((found for check in checks for found in check(own, alike)), "")


def _other_kind(own: Spread, others: Sequence[Spread]) -> str:
    def form(spread: Spread) -> str:
        unit = f" of {spread.counts.unit!r}" if spread.counts.unit else ""
        return _KINDS.get(spread.counts.kind, "ids") + unit

    ((usual, count),) = Counter(map(form, others)).most_common(1)
    is_bare = form(own) == "numbers" and usual.startswith("numbers")  # a unit may be left out
    if 2 * count <= len(others) + 1 or form(own) == usual or is_bare:
        return ""
    return f"holds {form(own)}, where the other sites have {usual}: another coding or unit"


def _sentinel(own: Spread, others: Sequence[Spread]) -> Iterator[str]:
    for value, share in own.exact.items() if own.counts.kind == "number" else ():
        if not is_sentinel(value) or share < _NOTABLE:
            continue
        lacking = [other for other in others if value not in other.exact]
        if 2 * len(lacking) <= len(others) or share * sum(s.filled for s in lacking) < _EXPECTED:
            continue
        if not value and any(other.shares for other in lacking):  # among codes, 0 is one more
            continue
        usual = np.concatenate([spread.points for spread in (own, *lacking)])
        usual = usual[usual != value]
        least, lower, middle, upper, most = np.quantile(usual, [0.02, 0.25, 0.5, 0.75, 0.98])
        is_far = abs(value - middle) > _FAR * (upper - lower) / _QUARTILES_APART
        if is_far and not least <= value <= most:
            yield (
                f"is {value:g} in {share:.0%} of its rows, far from the usual {roughly(lower)} to "
                f"{roughly(upper)}: a stand-in for missing values, whose cells should be empty"
            )


def _other_codes(own: Spread, others: Sequence[Spread]) -> Iterator[str]:
    if not own.shares or own.filled < ENOUGH or not all(other.shares for other in others):
        return
    holders = Counter(name for other in others for name in other.shares)
    rows = sum(other.filled for other in others) / len(others)
    new = {n: s for n, s in own.shares.items() if n not in holders and s * rows >= _SURELY_SEEN}
    lacked = {
        name: median(other.shares[name] for other in others)
        for name, count in holders.items()
        if count == len(others) and name not in own.shares
    }
    lacked = {n: share for n, share in lacked.items() if share * own.filled >= _SURELY_SEEN}
    is_replaced = any(
        1 / _LIKE_SHARES < share / other < _LIKE_SHARES or get_close_matches(name, [old], 1, 0.8)
        for name, share in new.items()
        for old, other in lacked.items()
    )
    theirs = [
        sum(share for n, share in other.shares.items() if holders[n] == 1) for other in others
    ]
    if (is_replaced or sum(new.values()) >= _STRANGE) and max(theirs) < _USUALLY_STRANGE:
        usual = [name for name in holders if name not in own.shares and holders[name] > 1]
        instead = f" in place of {listed(lacked or usual)}" if lacked or usual else ""
        yield f"has {listed(new)}{instead}, unlike all other sites: another spelling or coding"


def _other_unit(own: Spread, others: Sequence[Spread]) -> Iterator[str]:
    if own.counts.kind != "number" or all(len(other.shares) in range(1, 8) for other in others):
        return
    mine, theirs = _sizes(own), [sizes for other in others if len(sizes := _sizes(other))]
    if not len(mine) or len(theirs) < 2:
        return
    middle, middles = np.median(mine), np.array([np.median(sizes) for sizes in theirs])
    gap = np.abs(np.log(middle / middles)).min()
    is_apart = gap > max(math.log(_FACTOR), _TIMES_THE_OTHERS * np.ptp(np.log(middles)))
    ranges = (np.quantile(sizes, [0.1, 0.9]) for sizes in theirs)
    is_beyond = is_apart and not any(low <= middle <= high for low, high in ranges)
    if is_beyond and (gap > math.log(_NO_POPULATION) or _has_their_shape(mine, theirs)):
        usual = roughly(float(np.median(middles)))
        yield f"is about {roughly(middle)}, where the other sites have {usual}: another unit"


def _has_their_shape(mine: np.ndarray, theirs: Sequence[np.ndarray]) -> bool:
    """Another unit keeps the ratio of large to small values. Children's ages, say, do not."""
    own, *others = (np.ptp(np.log(np.quantile(sizes, [0.1, 0.9]))) for sizes in (mine, *theirs))
    return bool(min(others) / _LIKE_SHAPES <= own <= _LIKE_SHAPES * max(others))


def _sizes(spread: Spread) -> np.ndarray:
    """Those of its quantiles that are not 0, if they stand for enough rows."""
    sizes = np.abs(spread.points[spread.points != 0])
    return sizes if len(sizes) * spread.filled >= ENOUGH * len(spread.points) else sizes[:0]
