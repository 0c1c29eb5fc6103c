"""Numbers as people write them: with either decimal mark, thousands marks, or a unit."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

SIMPLE = r"-?[0-9]+(?:[.,][0-9]+)?(?:e[-+]?[0-9]+)?"
"""Cells that need no tidying, which in a large table are nearly all."""
NUMBER_LIKE = r"[-+($€£ ]*[\d.,][\d.,'’ ]*(?:e[-+]?\d+)?[-%$€£) ]*"

_OTHER = {".": ",", ",": "."}
_QUANTITY = (
    r"^(?P<sign>[-+]?)(?P<before>[a-z]{0,2}[$€£¥₹]|usd|eur|gbp|chf)? ?"
    r"(?P<digits>[-+]?[\d.,](?:[\d.,'’ ]*\d)?(?:e[-+]?\d+)?) ?"
    r"(?P<after>[^\d\s.,:)-][^\d]{0,15}?[23]?)?\.?$"
)


def _pattern(decimal: str) -> str:
    mark, group = f"[{decimal}]", f"[{_OTHER[decimal]} '’]"
    return (
        rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)(?:{mark}\d*)?|{mark}\d+)(?:e[-+]?\d+)?"
    )


@dataclass(frozen=True)
class Votes:
    """How many cells fit only a decimal point, and only a decimal comma."""

    point: int = 0
    comma: int = 0

    def __add__(self, other: "Votes") -> "Votes":
        return Votes(self.point + other.point, self.comma + other.comma)

    @property
    def mark(self) -> str:
        """The one that fits more cells, and empty if neither does."""
        return "" if self.point == self.comma else "," if self.comma > self.point else "."


def could_have_decimal_commas(text: pd.Series) -> bool:
    return bool(text.str.contains(r",|\.\d{3}\.").any())


def votes_in(text: pd.Series, semicolons: bool) -> tuple[Votes, pd.Series]:
    """With the cells that mean another number under each mark, such as 1,234."""
    text = text[text.str.contains("[.,]")]
    point, comma = (text.str.fullmatch(_pattern(mark)) for mark in ".,")
    both = text[point & comma]
    # Outside semicolon files, a lone point is a decimal point by every convention.
    doubtful = both if semicolons else both[both.str.contains(",")]
    return Votes(int((point & ~comma).sum()), int((comma & ~point).sum())), doubtful


def plain(text: pd.Series, mark: str) -> pd.Series:
    """With a decimal point and no thousands marks, and NaN for what is no number."""
    bare = text.str.replace(f"[{_OTHER[mark]} '’]", "", regex=True).str.replace(mark, ".")
    return bare.where(text.str.fullmatch(_pattern(mark)))


def values_of(text: pd.Series, simple: np.ndarray, mark: str) -> np.ndarray:
    easy = simple & ~text.str.contains(_OTHER[mark], regex=False).to_numpy()
    pointed = text[easy] if mark == "." else text[easy].str.replace(",", ".")
    values = np.empty(len(text))
    in_arrow = getattr(pointed.dtype, "storage", "") == "pyarrow"  # which parses much faster
    values[easy] = pointed.astype("double[pyarrow]" if in_arrow else float).to_numpy(float)
    values[~easy] = plain(text[~easy], mark).astype(float)
    return values


def quantities(text: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Each cell's number as text, and its unit. Both are empty if it is no quantity."""
    codes, distinct = pd.factorize(text)
    parts = pd.Series(distinct, dtype=str).str.extract(_QUANTITY).fillna("")
    # 1 year and 2 years have one unit, but 5 m and 5 ms do not.
    units = parts.before + parts.after.str.replace(r"^(.{3,})s$", r"\1", regex=True)
    number, unit = (
        own.iloc[codes].set_axis(text.index) for own in (parts.sign + parts.digits, units)
    )
    return number, unit
