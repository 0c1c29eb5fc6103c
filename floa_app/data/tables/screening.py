"""Which columns are no inputs unless they are asked for, and which of them group the rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from floa_app.data.names import listed
from floa_app.data.tables.groups import groups_in, keys_of
from floa_app.data.tables.identifiers import (
    Clue,
    Outcomes,
    clue_in_numbers,
    clue_in_texts,
    clue_in_title,
    may_be_people,
)
from floa_app.data.tables.row_numbers import numbers_the_rows
from floa_app.data.tables.stack import Stack
from floa_app.data.tables.titles import Title
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError

_LARGEST_EXACT = 2.0**63


@dataclass(frozen=True)
class Screened:
    groups: Sequence[str] = ()
    """The columns whose values say which rows belong together."""
    people: Sequence[str] = ()
    row_numbers: Sequence[str] = ()

    @property
    def left_out(self) -> set[str]:
        return {*self.people, *self.row_numbers}

    def notes(self) -> list[str]:
        keep = "List a real input in keep-columns"
        notes = (
            ("names, ids or free text", self.people, f"{keep}, or free text in text-column"),
            ("row numbers", self.row_numbers, keep),
        )
        return [f"Left out as {why}: {listed(names)}. {way}." for why, names, way in notes if names]


@dataclass
class Screening:
    stack: Stack
    settings: Settings
    outcomes: Outcomes | None
    sites: np.ndarray | None
    """Each row's, if the data has sites."""
    _whole: list[str] = field(default_factory=list)
    """The columns of whole numbers, as `_clue` comes upon them."""
    _titles: dict[str, Title] = field(default_factory=dict)

    def of(self, candidates: Sequence[str]) -> Screened:
        found = {name: self._clue(name) for name in candidates if name not in self._asked}
        people = {name: evidence for name, evidence in found.items() if evidence}
        # One person's rows also share a height and an income, so of numbers one column at most is
        # taken for ids by its values alone, and none once the people are known.
        guessed = [name for name in self._whole if Clue.NONE < found[name] <= Clue.LABEL]
        people = {name: evidence for name, evidence in people.items() if name not in guessed}
        named = self.stack.columns_in(self.settings.data.group_column)
        if not named and max(people.values(), default=Clue.NONE) < Clue.LABEL:
            guessed = [name for name in guessed if not self._is_the_site([name])]
            ranked = sorted(guessed, key=lambda name: (found[name], self._distinct(name)))
            people |= {name: found[name] for name in ranked[-1:]}
        groups = named or self._grouping(people)
        firsts = self._first_rows(groups)
        numbering = [n for n in self._whole if n not in people and self._is_numbering(n, firsts)]
        return Screened(groups, sorted(people), numbering)

    @cached_property
    def _asked(self) -> set[str]:
        kept = set(self.stack.columns_in(self.settings.data.keep_columns))
        for setting in ("group_column", "site_column", "ignore_columns"):
            if both := kept.intersection(
                self.stack.columns_in(getattr(self.settings.data, setting))
            ):
                other = setting.replace("_", "-")
                raise InputError(f"{listed(sorted(both))} is in both keep-columns and {other}")
        return kept.union(self.stack.columns_in(self.settings.data.categorical_columns))

    def _clue(self, name: str) -> Clue:
        census, title = self.stack.census(name), self._title(name)
        if census.is_numeric:
            values = self.stack.values(name)
            filled = values[~np.isnan(values)]
            if len(filled) == census.filled:
                if not len(filled) or (filled != filled.round()).any():
                    return Clue.NONE
                self._whole += [name] if np.abs(filled).max() < _LARGEST_EXACT else []
                return clue_in_numbers(values, title, self.outcomes)
        has_one_unit = 2 * census.units[census.unit] > census.filled
        if census.is_numeric or census.has_dates or has_one_unit:
            return clue_in_title(title, self._distinct(name))
        if not may_be_people(self.stack.categories(name), title):
            return Clue.NONE
        return clue_in_texts(keys_of(self.stack, [name]), title, self.outcomes)

    def _grouping(self, people: dict[str, Clue]) -> list[str]:
        """Of the surest columns the one that joins most rows, or all the parts of a name."""
        surest = max(people.values(), default=Clue.NONE)
        names = [name for name, evidence in people.items() if evidence == surest]
        if surest != Clue.PART_OF_A_NAME:
            names = sorted(names, key=self._group_count)[:1]
        if self._group_count(*names) == len(self.stack) or self._is_the_site(names):
            return []
        return names

    def _is_the_site(self, names: Sequence[str]) -> bool:
        """Then each person is a device, and is tested on other rows of their own."""
        if self.sites is None or (groups := groups_in(self.stack, names)) is None:
            return False
        return len(np.unique(groups * len(groups) + self.sites)) == len(np.unique(self.sites))

    def _is_numbering(self, name: str, firsts: np.ndarray | None) -> bool:
        """Whether it numbers the rows, or the groups."""
        values, title = self.stack.values(name), self._title(name)
        filled = ~np.isnan(values)
        choices = [filled]
        if firsts is not None and len(np.unique(values[filled])) <= np.count_nonzero(firsts):
            choices.append(filled & firsts)
        return any(
            numbers_the_rows(values[rows], title, None if self.sites is None else self.sites[rows])
            for rows in choices
        )

    def _first_rows(self, names: Sequence[str]) -> np.ndarray | None:
        groups = groups_in(self.stack, names)
        return None if groups is None else ~pd.Series(groups).duplicated().to_numpy()

    def _group_count(self, *names: str) -> int:
        groups = groups_in(self.stack, names)
        return len(self.stack) if groups is None else int(groups.max()) + 1

    def _distinct(self, name: str) -> int:
        return len(set(self.stack.categories(name)) - {""})

    def _title(self, name: str) -> Title:
        if name not in self._titles:
            self._titles[name] = Title.of(self.stack.title(name))
        return self._titles[name]


def outcomes_of(stack: Stack, label: str, classes: np.ndarray | None) -> Outcomes:
    if classes is not None:
        return Outcomes(pd.factorize(classes)[0], are_classes=True)
    values = stack.joined(lambda part: part.numbers(label, stack.census(label).unit))
    return Outcomes(pd.Series(values).rank(pct=True).to_numpy(), are_classes=False)
