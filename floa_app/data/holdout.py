"""The test set of data that comes without one."""

import numpy as np

from floa_app.support.errors import InputError

_EVERY = 5


def hold_out(count: int, labels: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Rows to train on and rows to test on: a fifth of each class, the same for every seed."""
    # RandomState, unlike Generator, promises the same stream in every NumPy release.
    order = np.random.RandomState(0).permutation(count)
    groups = [order] if labels is None else [order[labels[order] == c] for c in np.unique(labels)]
    held = np.sort(np.concatenate([group[_EVERY - 1 :: _EVERY] for group in groups]))
    if len(held) == 0:
        raise InputError(f"{count} examples are too few to set a fifth aside for testing")
    return np.setdiff1d(order, held), held


def hold_out_within(sites: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Marks a fifth of each site's rows of each class, however few those are, but never all."""
    if not (held := _every_fifth(sites, labels)).any():
        raise InputError(f"{len(sites)} examples are too few to set a fifth aside for testing")
    return held


def hold_out_groups(groups: np.ndarray, sites: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
    """Marks the rows of a fifth of each site's groups, by their rarest class.

    Every class keeps a training row. So does every site, unless only whole sites can be tested.
    """
    labels = np.zeros_like(groups) if labels is None else labels
    rarest_first = np.argsort(np.bincount(labels)[labels], kind="stable")
    chosen = rarest_first[np.unique(groups[rarest_first], return_index=True)[1]]
    for within in (sites, np.zeros_like(sites)):
        held = _every_fifth(within[chosen], labels[chosen])[groups]
        for kinds in (labels, within):
            held &= ~needed_back(groups, kinds, held)
        if held.any():
            return np.asarray(held)
    raise InputError(
        f"its rows belong to {len(chosen)} people or groups, too few to set a fifth aside for "
        "testing; set test-dataset"
    )


def needed_back(groups: np.ndarray, kinds: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """Marks the rows of one group for each kind, such as a site, whose rows are all `taken`."""
    lacking = np.flatnonzero(~np.isin(kinds, kinds[~taken]))
    return np.isin(groups, groups[lacking[np.unique(kinds[lacking], return_index=True)[1]]])


def _every_fifth(sites: np.ndarray, labels: np.ndarray) -> np.ndarray:
    order = np.lexsort((np.random.RandomState(0).permutation(len(sites)), labels, sites))
    is_first = np.r_[True, (np.diff(sites[order]) != 0) | (np.diff(labels[order]) != 0)]
    is_alone = is_first & np.r_[is_first[1:], True]
    held = np.zeros(len(sites), bool)
    held[order] = (np.arange(len(sites)) % _EVERY == _EVERY - 1) & ~is_alone
    return held
