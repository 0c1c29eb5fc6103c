"""Sites in tables: a column that names them, or a file each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from floa_app.data.names import in_natural_order, names_in
from floa_app.data.site_files import tested_rows
from floa_app.data.sites import NO_SITE, Division, Sites, divide
from floa_app.data.tables.cells import Cells
from floa_app.data.tables.encoding import TableEncoding
from floa_app.data.tables.files import Sheet
from floa_app.data.tables.stack import Stack
from floa_app.settings.specs import DataSpec
from floa_app.support.errors import InputError


def with_common_columns(tables: Sequence[Sheet], ignored: str) -> tuple[list[Sheet], list[str]]:
    """All with the columns that half of them have, and warnings. No file changes the others'."""
    if len(tables) == 1:
        return list(tables), []
    counts = Counter(name for table in tables for name in table.frame.columns)
    unused = names_in(ignored, counts)
    common = [name for name, count in counts.items() if 2 * count >= len(tables) or name in unused]
    alike, warnings = [], []
    for table in tables:
        absent = [name for name in common if name not in table.frame]
        if lacked := ", ".join(repr(name) for name in absent if name not in unused):
            warnings.append(f"{table.path} lacks {lacked}; its values there count as missing.")
        if extra := ", ".join(map(repr, table.frame.columns.difference(common, sort=False))):
            warnings.append(f"{table.path} has {extra}, unlike most sites; that is left out.")
        alike.append(table.with_frame(table.frame.assign(**dict.fromkeys(absent, ""))[common]))
    return alike, warnings


def divide_by(
    stack: Stack,
    columns: Sequence[str],
    classes: np.ndarray | None,
    spec: DataSpec,
    has_test: bool,
    groups: np.ndarray | None,
) -> Division:
    if len(columns) > 1:
        raise InputError("site-column takes one column")
    found = _sites_in(stack, columns[0])
    if (found == "").any():
        advice = "mend or remove the row, or list the word in not-missing"
        raise InputError(stack.fault(found == "", columns[0], f"names no site; {advice}"))
    spellings = stack.spellings(columns[0], found)
    keys = sorted(spellings, key=in_natural_order)
    names, owners = [spellings[key] for key in keys], pd.Index(keys).get_indexer(found)
    tested = tested_rows(names, owners, spec.test_sites, np.zeros(len(owners), bool), has_test)
    return divide(names, owners, classes, tested, groups)


def with_tested(sites: Sites, test: Cells, spec: DataSpec, encoding: TableEncoding) -> Sites:
    """The rows of another table belong to sites if it has the site column.

    Where each site had a file, that is the column `site`, unless the model takes it.
    """
    columns = names_in(spec.site_column or "site", test.table.frame.columns)
    if columns[0] not in {*test.table.frame.columns} - {own.name for own in encoding.features}:
        return replace(sites, of_test=np.full(len(test), NO_SITE))
    stack = Stack([test])
    named = Cells(test.table.with_frame(pd.DataFrame({columns[0]: sites.names})), test.conventions)
    known, found = list(_sites_in(Stack([named]), columns[0])), _sites_in(stack, columns[0])
    spellings = stack.spellings(columns[0], found)
    new = sorted(spellings.keys() - {"", *known}, key=in_natural_order)
    names = (*sites.names, *(spellings[key] for key in new))
    return replace(sites, names=names, of_test=pd.Index(known + new).get_indexer(found))


def _sites_in(stack: Stack, column: str) -> np.ndarray:
    return stack.categories(column, as_written=True)
