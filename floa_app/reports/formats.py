"""A table as CSV, Markdown and LaTeX. In each, a user's text stays text."""

import csv
import io
import re
from collections.abc import Callable, Sequence

from pylatexenc.latexencode import unicode_to_latex

from floa_app.reports.entries import Entry, Number, Table

_STARTS_A_FORMULA = re.compile(r"[=+\-@]")
_PLAIN_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?(e[+-]?\d+)?")
_MARKUP = re.compile(r"[\\`*_\[\]<>|&$~#!]")


def _line(entry: Entry) -> str:
    """Without line breaks and control characters, which a terminal or TeX would act on."""
    return "".join(c if c.isprintable() else " " for c in str(entry)).strip()


def as_csv(table: Table) -> str:
    """Numbers are not rounded, and a deviation, a paper's figure or a mark gets its own column."""
    columns: list[list[object]] = []
    for title, *entries in zip(table.header, *table.rows, strict=True):
        columns.append([_inert(e) for e in (title, *entries)])
        for suffix, part in (("sd", "deviation"), ("paper", "paper"), ("failed", "failed")):
            values = [getattr(entry, part, None) for entry in entries]
            if any(value not in (None, "") for value in values):
                columns.append([_inert(f"{title} {suffix}"), *values])
    text = io.StringIO()
    csv.writer(text).writerows(zip(*columns, strict=True))
    return "\ufeff" + text.getvalue()  # without the mark Excel misreads UTF-8


def _inert(entry: Entry) -> object:
    if isinstance(entry, Number):
        return entry.mean
    text = _line(entry)
    return (
        f"'{text}" if _STARTS_A_FORMULA.match(text) and not _PLAIN_NUMBER.fullmatch(text) else text
    )


def as_markdown(table: Table) -> str:
    def escaped(entry: Entry) -> str:
        return _MARKUP.sub(lambda match: "\\" + match[0], _line(entry))

    def row(entries: Sequence[Entry]) -> str:
        return "| " + " | ".join(map(escaped, entries)) + " |"

    rule = "|" + "|".join("--:" if numeric else "---" for numeric in _numeric(table)) + "|"
    lines = [f"**{escaped(table.title)}**", "", row(table.header), rule, *map(row, table.rows)]
    return "\n".join([*lines, *(["", escaped(table.note)] if table.note else []), ""])


def as_latex(table: Table) -> str:
    """A `tabular` alone, to be `\\input` where its caption is."""

    def escaped(entry: Entry) -> str:
        text = unicode_to_latex(_line(entry), unknown_char_warning=False)
        # In the default font encoding | is a dash, and -- is one in any.
        return str(re.sub("-(?=-)", "-{}", text).replace("|", r"\textbar{}"))

    def row(entries: Sequence[Entry]) -> str:
        # The braces keep a leading [ or * from joining the line break before it.
        return "{}" + " & ".join(map(escaped, entries)) + r" \\"

    alignment = "".join("r" if numeric else "l" for numeric in _numeric(table))
    lines = [
        f"% {_line(table.title)}. {table.note}".rstrip(),
        r"% Needs \usepackage{booktabs}.",
        rf"\begin{{tabular}}{{{alignment}}}",
        *(r"\toprule", row(table.header), r"\midrule", *map(row, table.rows), r"\bottomrule"),
        r"\end{tabular}",
    ]
    return "\n".join([*lines, ""])


def _numeric(table: Table) -> list[bool]:
    columns = zip(table.header, *table.rows, strict=True)
    return [any(isinstance(entry, Number) for entry in column) for column in columns]


FORMATS: dict[str, Callable[[Table], str]] = {"csv": as_csv, "md": as_markdown, "tex": as_latex}
