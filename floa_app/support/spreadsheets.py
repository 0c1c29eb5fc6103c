"""CSV that a spreadsheet opens as it was meant."""

import csv
import io
import re
from collections.abc import Iterable

_STARTS_A_FORMULA = re.compile(r"[=+\-@]")
_PLAIN_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?(e[+-]?\d+)?")


def one_line(entry: object) -> str:
    """Without line breaks and control characters, which a terminal or TeX would act on."""
    return "".join(c if c.isprintable() else " " for c in str(entry)).strip()


def inert(entry: object) -> str:
    """Text that is not taken for a formula."""
    text = one_line(entry)
    return (
        f"'{text}" if _STARTS_A_FORMULA.match(text) and not _PLAIN_NUMBER.fullmatch(text) else text
    )


def needs_mark(texts: Iterable[str]) -> bool:
    """Without the mark, Excel misreads UTF-8. With it, a plain reader misreads the first title."""
    return not all(map(str.isascii, texts))


def csv_text(rows: Iterable[Iterable[object]], marked: bool = False) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return ("\ufeff" if marked or needs_mark([text.getvalue()]) else "") + text.getvalue()
