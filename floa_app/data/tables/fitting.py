"""Decide what each column holds, and fit its encoding on the training rows alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from floa_app.data.names import names_in
from floa_app.data.tables import advice, dates
from floa_app.data.tables.columns import Column
from floa_app.data.tables.encoding import TableEncoding
from floa_app.data.tables.stack import Stack
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError

_SURELY_CLASSES = 30
_ROWS_A_CATEGORY = 10


@dataclass
class Fitter:
    stack: Stack
    labels: Sequence[str]
    settings: Settings

    def fit(self, rows: np.ndarray, names: Sequence[str]) -> TableEncoding:
        """`names` are the columns to take as inputs."""
        is_survival = self.settings.data.objective == "survival"
        encoding = TableEncoding(
            features=self.features(rows, names),
            targets=[self._target(name, rows) for name in self.labels],
            not_missing=names_in(self.settings.data.not_missing) or None,
            survival=is_survival or None,
        )
        if len(encoding.classes) == 1:
            raise InputError(
                f"the label {self.labels[0]!r} has only the value {encoding.classes[0]!r}"
            )
        return encoding

    @cached_property
    def candidates(self) -> list[str]:
        """The columns that no setting gives another part. Sorted, so that their order is moot."""
        own = self.settings.data
        settings = own.ignore_columns, own.site_column, own.group_column, own.text_column
        taken = {name for setting in settings for name in self.stack.columns_in(setting)}
        return sorted(set(self.stack.columns) - {*self.labels, *taken})

    @cached_property
    def classes(self) -> np.ndarray | None:
        """Each row's class, unless it is a regression."""
        name = self.labels[0]
        if not self._has_classes():
            return None
        return self.stack.categories(name, bool(self._equal_codes(name)))

    def features(self, rows: np.ndarray, names: Sequence[str]) -> list[Column]:
        """These columns as inputs, each of the kind that its cells show."""
        if texts := self.stack.columns_in(self.settings.data.text_column):
            if len(texts) > 1:
                raise InputError("text-column takes one column")
            return [Column(name=texts[0], title=self.stack.title(texts[0]), text=True)]
        categorical = set(self.stack.columns_in(self.settings.data.categorical_columns))
        return [
            self.categorical(name, rows) if name in categorical else self._feature(name, rows)
            for name in names
        ]

    def _has_classes(self) -> bool:
        objective, name = self.settings.data.objective, self.labels[0]
        if objective == "classification" and len(self.labels) > 1:
            raise InputError("a classification takes one label column")
        if objective == "survival" and len(self.labels) != 2:
            raise InputError("survival takes two label columns: label=TIME,EVENT")
        if objective != "auto" or len(self.labels) > 1:
            return objective == "classification"
        is_numeric = self.stack.census(name).is_numeric
        if self._unit(name):
            return len(set(self.stack.categories(name))) <= _SURELY_CLASSES and not is_numeric
        if not is_numeric:
            return True
        values = np.unique(self.stack.joined(lambda part: part.numbers(name)))
        if (values % 1 > 0).any():
            if len(values) <= _SURELY_CLASSES:
                self._require_no_codes(name)
            return False
        if len(values) > _SURELY_CLASSES:
            raise InputError(
                f"the label {name!r} has {len(values)} different whole numbers; "
                "set objective to classification or regression"
            )
        return True

    def _require_no_codes(self, name: str) -> None:
        if codes := self._equal_codes(name):
            raise InputError(
                f"the label {name!r} has both {' and '.join(codes)}; set objective=classification "
                "if they are different codes, or objective=regression if they are one number"
            )

    def _target(self, name: str, rows: np.ndarray) -> Column:
        if self.settings.data.objective == "next-word":
            return self._numbers(Column(name=name, text=True), rows)
        if self.classes is None and self.settings.data.objective == "survival":
            return Column(name=name, title=self.stack.title(name), unit=self._unit(name))
        if self.classes is None:
            return self._numbers(Column(name=name, unit=self._unit(name)), rows)
        self.stack.warnings += advice.on_classes(self.stack, name, self.classes)
        return self.categorical(name, rows)

    def _feature(self, name: str, rows: np.ndarray) -> Column:
        census = self.stack.census(name)
        if census.has_dates or census.unit:
            try:
                if census.has_dates:
                    return self._dates(name, rows)
                return self._numbers(Column(name=name, unit=census.unit), rows)
            except InputError:
                if census.is_numeric or not self._may_be_categories(name, rows):
                    raise
        elif census.is_numeric:
            return self._numbers(Column(name=name), rows)
        return self.categorical(name, rows)

    def _may_be_categories(self, name: str, rows: np.ndarray) -> bool:
        """Whether a few texts come again and again, as `5 mg`, `10 mg` and `placebo` do."""
        count = len(set(self.stack.categories(name)[rows]))
        are_few = count <= min(_SURELY_CLASSES, len(rows) / _ROWS_A_CATEGORY)
        return are_few and not self.stack.census(name).has_dates

    def _unit(self, name: str) -> str | None:
        return self.stack.census(name).unit or None

    def _numbers(self, column: Column, rows: np.ndarray) -> Column:
        values = self.stack.joined(column.values)[rows]
        column.title, filled = self.stack.title(column.name), ~np.isnan(values)
        if count := np.count_nonzero(filled):
            mean = np.where(filled, values, 0).sum() / count
            variance = np.where(filled, (values - mean) ** 2, 0).sum() / count
            column.mean, column.std = float(mean), float(np.sqrt(variance)) or 1.0
        return column

    def _dates(self, name: str, rows: np.ndarray) -> Column:
        column = self._numbers(Column(name=name, cycles=[]), rows)
        orders = {dates.order_shown(part.text(name)) for part in self.stack.parts} - {""}
        column.date_order = (
            orders.pop() if len(orders) == 1 else self.settings.data.date_order or None
        )
        days = pd.Series(self.stack.joined(column.values)[rows]).dropna()
        # A cycle that the data does not go round would only repeat the date itself.
        column.cycles = [
            period
            for period in dates.CYCLES
            if days.max() - days.min() >= period / 2 and (days % period).round(6).nunique() > 1
        ]
        return column

    def categorical(self, name: str, rows: np.ndarray) -> Column:
        """The column as categories, whatever its cells look like."""
        as_written = bool(self._equal_codes(name))
        spellings = self.stack.spellings(name, self.stack.categories(name, as_written), rows)
        categories = sorted(spellings, key=lambda text: (len(text) * text.isdecimal(), text))
        return Column(
            name=name,
            categories=categories,
            title=self.stack.title(name),
            spellings=[spellings[category] for category in categories],
            as_written=as_written or None,
        )

    def _equal_codes(self, name: str) -> list[str]:
        """Two ways in which the column writes one number, such as 1.1 and 1.10, if it has any."""
        if np.isnan(self.stack.values(name)).all():
            return []
        values, codes = (self.stack.categories(name, written) for written in (False, True))
        first: dict[str, str] = {}
        for value, code in dict.fromkeys(zip(values, codes, strict=True)):
            if first.setdefault(value, code) != code:
                return sorted([first[value], code])
        return []
