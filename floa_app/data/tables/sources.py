"""The tables that the settings name, and which of their rows are for testing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from floa_app.data.holdout import hold_out, hold_out_groups
from floa_app.data.names import names_in, possible_names
from floa_app.data.site_files import SiteFiles
from floa_app.data.sites import Division
from floa_app.data.tables import site_tables
from floa_app.data.tables.cells import Cells, Conventions
from floa_app.data.tables.encoding import TableEncoding, require_labels
from floa_app.data.tables.files import Sheet, read_table
from floa_app.data.tables.headers import USUAL_LABELS, Header, missing_label
from floa_app.data.tables.stack import Stack
from floa_app.data.tables.totals import without_totals
from floa_app.settings.model import Settings
from floa_app.support.errors import blame


@dataclass(frozen=True)
class Sources:
    tables: Sequence[Sheet]
    test: Sheet | None
    labels: Sequence[str]
    settings: Settings
    files: SiteFiles | None = None
    """Whose the tables are, if each site has its own."""

    @classmethod
    def read(cls, settings: Settings, files: SiteFiles | None = None) -> "Sources":
        """`files` take the place of `dataset`."""
        spec, next_word = settings.data, settings.data.objective == "next-word"
        label = spec.text_column if next_word else spec.label
        header = replace(Header.with_label(possible_names(label)), fewest=1 if next_word else 2)
        paths = [part.path for part in files.parts] if files else [spec.source]
        tables = [read_table(path, header) for path in paths]
        labels = _label_columns(tables[0], label)
        for table in tables:
            if absent := [name for name in labels if name not in table.frame]:
                with blame(str(table.path)):
                    raise missing_label(absent, table.frame.columns)
        header = replace(header, names=labels)
        test = read_table(spec.test_dataset, header) if spec.test_dataset else None
        return cls(tables, test, labels, settings, files)

    @property
    def not_missing(self) -> list[str]:
        return names_in(self.settings.data.not_missing)

    @property
    def conventions(self) -> Conventions:
        """As the settings have them."""
        return Conventions(
            self.settings.data.decimal, self.settings.data.date_order, self.not_missing
        )

    def stack(self, encoding: TableEncoding | None = None) -> Stack:
        """The rows of `tables`, each with a label, as that encoding or the settings read them."""
        objective, ignored = self.settings.data.objective, self.settings.data.ignore_columns
        tables, warnings = site_tables.with_common_columns(self.tables, ignored)
        stack = Stack([self.cells(table, warnings, encoding) for table in tables], warnings)
        for cells in stack.parts:
            for name in self.labels if objective != "next-word" else ():
                require_labels(cells, name, objective != "regression")
        return stack

    def cells(self, table: Sheet, warnings: list[str], encoding: TableEncoding | None) -> Cells:
        words = (encoding.not_missing or ()) if encoding else self.not_missing
        cells = Cells(table, replace(self.conventions, not_missing=words))
        if not (encoding and encoding.keeps_totals):
            cells, found = without_totals(cells)
            warnings += found
        return cells

    def sites_of(self, stack: Stack) -> np.ndarray | None:
        """A number for each row's site, if the data has sites."""
        if self.files:
            return self.files.owners([len(part) for part in stack.parts])
        column = stack.columns_in(self.settings.data.site_column)
        return pd.factorize(stack.categories(column[0], as_written=True))[0] if column else None

    def divide(
        self, stack: Stack, classes: np.ndarray | None, groups: np.ndarray | None = None
    ) -> Division:
        """`classes` has each row's, unless it is a regression, and `groups` if it has any."""
        codes, has_test = None if classes is None else pd.factorize(classes)[0], bool(self.test)
        if self.files:
            return self.files.divide(
                [len(part) for part in stack.parts], codes, self.settings, groups
            )
        if column := stack.columns_in(self.settings.data.site_column):
            return site_tables.divide_by(stack, column, codes, self.settings.data, has_test, groups)
        if has_test:
            return Division(np.arange(len(stack)), np.arange(0), groups=groups)
        if groups is None:
            return Division(*hold_out(len(stack), codes))
        held = hold_out_groups(groups, np.zeros_like(groups), codes)
        return Division(np.flatnonzero(~held), np.flatnonzero(held), groups=groups)


def _label_columns(table: Sheet, setting: str) -> list[str]:
    columns = list(table.frame.columns)
    named, usual = names_in(setting, columns), [n for n in USUAL_LABELS if n in columns]
    if not named and len(usual) != 1:
        raise missing_label(USUAL_LABELS, columns)
    return named or usual
