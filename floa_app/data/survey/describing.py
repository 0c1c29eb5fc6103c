"""A site's table, as its answer to the survey."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from floa_app.data.survey.answer import LONGEST_NAME, MOST_COLUMNS, Answer, Counts
from floa_app.data.survey.counting import FEWEST, Counting
from floa_app.data.tables.columns import Column
from floa_app.data.tables.fitting import Fitter
from floa_app.data.tables.groups import groups_in
from floa_app.data.tables.screening import Screened, Screening, outcomes_of
from floa_app.data.tables.sources import Sources
from floa_app.data.tables.stack import Stack
from floa_app.support.errors import InputError

MakeCounting = Callable[[int], Counting]
"""From the number of counts to which one row adds."""


def describe_table(sources: Sources, counting: MakeCounting = lambda _: Counting()) -> Answer:
    """The answer for one site's table, or tables."""
    stack = sources.stack()
    return _Table(sources, stack, counting(len(stack.columns) + 1)).answer()


@dataclass
class _Table:
    sources: Sources
    stack: Stack
    counting: Counting

    def answer(self) -> Answer:
        fitter, spec, screened = self._fitter, self.sources.settings.data, self._screened
        names = [own for own in fitter.candidates if own not in screened.left_out]
        if max(map(len, self.stack.columns)) > LONGEST_NAME or len(names) > MOST_COLUMNS:
            raise InputError(
                f"a survey takes {MOST_COLUMNS:,} columns, with names of {LONGEST_NAME} characters"
            )
        inputs = fitter.features(np.arange(len(self.stack)), names)
        unnamed = [] if spec.text_column else sorted(screened.left_out)
        return Answer(
            kind="a table",
            rows=self.counting.count(len(self.stack)),
            labels=[self._counts(self._label(own)) for own in self._labels],
            columns=[
                *map(self._counts, inputs),
                *(Counts(name=own, kind="identifier") for own in unnamed),
            ],
            groups=list(screened.groups),
        )

    @property
    def _labels(self) -> list[str]:
        return [] if self.sources.settings.data.objective == "next-word" else [*self.sources.labels]

    @cached_property
    def _fitter(self) -> Fitter:
        return Fitter(self.stack, self.sources.labels, self.sources.settings)

    @cached_property
    def _screened(self) -> Screened:
        outcomes = None
        for name in self._labels[:1]:
            classes = self.stack.categories(name)
            is_number = self._label(name).categories is None and len({*classes}) > 2
            outcomes = outcomes_of(self.stack, name, None if is_number else classes)
        screening = Screening(self.stack, self.sources.settings, outcomes, None)
        return screening.of(self._fitter.candidates)

    @cached_property
    def _people(self) -> np.ndarray | None:
        """Each row's person. Under noise every row counts by itself, as in training."""
        is_exact = type(self.counting) is Counting
        return groups_in(self.stack, self._screened.groups) if is_exact else None

    def _label(self, name: str) -> Column:
        census = self.stack.census(name)
        if self.sources.settings.data.objective != "classification" and (
            census.is_numeric or census.unit
        ):
            return Column(name=name, unit=census.unit or None)
        return self._fitter.categorical(name, np.arange(len(self.stack)))

    def _counts(self, column: Column) -> Counts:
        name, counting = column.name, self.counting
        known: dict[str, Any] = {"name": name, "title": self.stack.title(name)[:LONGEST_NAME]}
        if column.categories is not None:
            found = self._each_once(self.stack.categories(name, bool(column.as_written)))
            told = counting.categories(found[found != ""])
            spelt = dict(zip(column.categories, column.shown_categories, strict=True))
            spellings = {own: spelt[own][:LONGEST_NAME] for own in told if spelt[own] != own}
            missing = counting.count(int((found == "").sum()))
            return Counts(
                **known, kind="category", missing=missing, categories=told, spellings=spellings
            )
        values = self._each_once(self.stack.joined(column.values))
        filled = values[~np.isnan(values)]
        has_unit = self.stack.census(name).units[column.unit or ""] >= FEWEST
        return Counts(
            **known,
            kind="text" if column.text else "number" if column.cycles is None else "date",
            unit=column.unit if column.unit and has_unit else "",
            is_whole=2 * int((filled % 1 > 0).sum()) < FEWEST <= len(filled),
            missing=counting.count(len(values) - len(filled)),
            cells=counting.cells(filled),
        )

    def _each_once(self, values: np.ndarray) -> np.ndarray:
        """One row of each person, or their visits would make a value of theirs common."""
        if self._people is None:
            return values
        shuffled = np.random.RandomState(0).permutation(len(values))
        firsts = np.unique(self._people[shuffled], return_index=True)[1]
        return np.asarray(values[shuffled[firsts]])
