"""Data that already belongs to sites: which rows train, which test, and whose they are."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from floa_app.data.holdout import hold_out_groups, hold_out_within
from floa_app.support.errors import InputError

NO_SITE = -1


@dataclass(frozen=True)
class Sites:
    names: tuple[str, ...]
    """First those that train, each at its device's number. Then those that are only tested."""
    of_train: np.ndarray
    """For each training example, its site's position in `names`."""
    of_test: np.ndarray
    """The same, or `NO_SITE`."""

    @cached_property
    def devices(self) -> tuple[str, ...]:
        return self.names[: self.of_train.max() + 1]


@dataclass(frozen=True)
class Division:
    kept: np.ndarray
    held: np.ndarray
    sites: Sites | None = None
    groups: np.ndarray | None = None
    """For every row, kept or held, a number that it shares with the rows that belong with it."""


def divide(
    names: Sequence[str],
    owners: np.ndarray,
    classes: np.ndarray | None,
    tested: np.ndarray | None,
    groups: np.ndarray | None = None,
) -> Division:
    """`owners` has each row's position in `names`. Without `tested`, a fifth of each site is."""
    if tested is None and groups is not None:
        tested = hold_out_groups(groups, owners, classes)
    elif tested is None:
        tested = hold_out_within(owners, np.zeros_like(owners) if classes is None else classes)
    kept, held = np.flatnonzero(~tested), np.flatnonzero(tested)
    if not len(kept):
        raise InputError("no site is left to train")
    training = np.unique(owners[kept])
    order = np.concatenate([training, np.setdiff1d(np.arange(len(names)), training)])
    position = np.argsort(order)
    sites = Sites(tuple(names[k] for k in order), position[owners[kept]], position[owners[held]])
    return Division(kept, held, sites, groups)


def rows_by_site(owners: np.ndarray, count: int) -> list[np.ndarray]:
    order = np.argsort(owners, kind="stable")
    starts = np.searchsorted(owners[order], np.arange(count + 1))
    return [order[starts[k] : starts[k + 1]] for k in range(count)]
