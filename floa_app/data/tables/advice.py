"""Warnings about a label that can be read, but may not say what was meant."""

import re
from collections.abc import Iterator
from difflib import get_close_matches

import numpy as np
import pandas as pd

from floa_app.data.tables.stack import Stack

_FEWEST_ROWS = 10
_RARE = 0.05  # of the class that it resembles
_MOST_NAMED = 5


def on_classes(stack: Stack, name: str, classes: np.ndarray) -> Iterator[str]:
    counts = pd.Series(classes).value_counts()
    rare = counts[(counts == 1) | (counts <= _RARE * counts.max())]
    told = 0
    for own, count in rare.sort_values(kind="stable").items():
        common = counts.index[(_RARE * counts >= count) | ((count == 1) & (counts >= 5))]
        if twin := _resembled(own, list(common)):
            shown = stack.spellings(name, classes, classes == twin)[twin]
            problem = f"resembles {shown!r}, which has {counts[twin]:,} rows to its {count}"
            yield stack.fault(classes == own, name, f"{problem}; unless mended, it is a class.")
        elif count == 1 and counts.median() >= _FEWEST_ROWS:
            yield stack.fault(classes == own, name, "is the only row of its class.")
        else:
            continue
        if (told := told + 1) == _MOST_NAMED:
            return


def _resembled(text: str, others: list[str]) -> str | None:
    """Numbers that differ, as in grade 1 and grade 2, are no slip."""

    def digits(own: str) -> str:
        return re.sub(r"\D", "", own)

    candidates = [own for own in others if own != text and digits(own) == digits(text)]
    return next(iter(get_close_matches(text, candidates, n=1, cutoff=0.65)), None)
