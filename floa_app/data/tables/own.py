"""A party's own table, read by the preprocessing that all parties share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from floa_app.data.examples import TensorExamples
from floa_app.data.tables.cells import Cells, Conventions
from floa_app.data.tables.encoding import TableEncoding, require_labels
from floa_app.data.tables.files import read_table
from floa_app.data.tables.groups import keys_of
from floa_app.data.tables.stack import Stack
from floa_app.data.tables.totals import without_totals
from floa_app.settings.given import Source

_MOST_LACKED = 0.5


def own_table(
    path: Source, preprocessing: Mapping[str, Any], decimal: str, date_order: str, is_surveyed: bool
) -> tuple[TensorExamples, list[str], np.ndarray | None]:
    """Its examples, warnings, and for each row a number that follows from whose it is, or 0."""
    how = TableEncoding.model_validate(preprocessing)
    table = read_table(path, how.header)
    absent = [own.name for own in how.features if own.name not in table.frame]
    if is_surveyed and len(absent) <= _MOST_LACKED * len(how.features):
        table = table.with_frame(table.frame.assign(**dict.fromkeys(absent, "")))
    cells, warnings = without_totals(how.cells(table, Conventions(decimal, date_order)))
    if is_surveyed and how.classes:
        require_labels(cells, (label := how.targets[0]).name)
        if 0 < (unknown := label.codes(cells) < 0).mean() <= _MOST_LACKED:
            problem = (
                f"is too rare for the survey; it and {unknown.sum() - 1} more rows are left out."
            )
            warnings.append(str(cells.fault(unknown, label.name, problem)))
            cells = Cells(cells.table.with_frame(cells.table.frame[~unknown]), cells.conventions)
    people = None
    if how.groups and {*how.groups} <= {*table.frame.columns}:
        keys = keys_of(Stack([cells]), how.groups)
        people = np.where(keys == "", np.uint64(0), pd.util.hash_array(keys))
    return how.examples(cells), warnings, people
