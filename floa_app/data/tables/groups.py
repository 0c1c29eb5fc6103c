"""Which rows of a table belong together, such as the visits of one patient."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from floa_app.data.tables.cells import Cells
from floa_app.data.tables.stack import Stack

_NOBODY = frozenset({"none", "unknown", "anonymous", "missing", "-", "–", "—"})


def keys_in(cells: Cells, name: str) -> np.ndarray:
    """Whom each row names, in one spelling, and empty for nobody. 007 is 7."""
    column = cells.table.frame[name] if cells.stores_numbers(name) else None
    if column is not None and column.dtype.kind in "iu":  # as a float, a long id would be rounded
        return np.asarray(column.astype(str).to_numpy(object, na_value=""))
    codes, distinct = pd.factorize(cells.categories(name, as_written=True))
    keys = ["" if own in _NOBODY else own.lstrip("0") or own[:1] for own in distinct]
    return np.array(keys, object)[codes]


def keys_of(stack: Stack, names: Sequence[str]) -> np.ndarray:
    """The same for several columns together, such as the first and the last name."""
    first, *others = (np.concatenate([keys_in(own, name) for own in stack.parts]) for name in names)
    if not others:
        return first
    return np.array(["\t".join(own).rstrip() for own in zip(first, *others, strict=True)], object)


def groups_in(stack: Stack, names: Sequence[str] | None) -> np.ndarray | None:
    """Each row's group, counted from 0. None if no two rows share one."""
    if not names:
        return None
    keys = keys_of(stack, names)
    codes = pd.factorize(keys)[0]
    groups = pd.factorize(np.where(keys == "", -1 - np.arange(len(keys)), codes))[0]
    return np.asarray(groups) if groups.max() + 1 < len(groups) else None
