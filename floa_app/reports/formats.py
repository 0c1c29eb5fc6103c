"""A table as CSV, Markdown and LaTeX. In each, a user's text stays text."""

import math
import re
from collections.abc import Callable, Iterable, Sequence

from pylatexenc.latexencode import unicode_to_latex

from floa_app.reports.entries import Entry, Number, Table
from floa_app.support.spreadsheets import csv_text, inert, one_line

_MARKUP = re.compile(r"[\\`*_\[\]<>|&$~#!]")


def as_csv(table: Table) -> str:
    """Numbers are not rounded, and a deviation, a paper's figure or a mark gets its own column."""
    columns: list[list[object]] = []
    for title, *entries in zip(table.header, *table.rows, strict=True):
        columns.append([_inert(e) for e in (title, *entries)])
        for suffix, part in (("sd", "deviation"), ("paper", "paper"), ("failed", "failed")):
            values = [getattr(entry, part, None) for entry in entries]
            if any(value not in (None, "") for value in values):
                columns.append([_inert(f"{title} {suffix}"), *values])
    return csv_text(zip(*columns, strict=True), marked=True)


def _inert(entry: Entry) -> object:
    return entry.mean if isinstance(entry, Number) else inert(entry)


def points_as_csv(header: Sequence[str], points: Iterable[Sequence[object]]) -> str:
    """The numbers behind a figure. Where it shows nothing, the cell is empty."""

    def cell(value: object) -> object:
        if isinstance(value, float) and not math.isfinite(value):
            return None
        return inert(value) if isinstance(value, str) else value

    return csv_text((map(cell, row) for row in (header, *points)), marked=True)


def as_markdown(table: Table) -> str:
    def escaped(entry: Entry) -> str:
        return _MARKUP.sub(lambda match: "\\" + match[0], one_line(entry))

    def row(entries: Sequence[Entry]) -> str:
        return "| " + " | ".join(map(escaped, entries)) + " |"

    rule = "|" + "|".join("--:" if numeric else "---" for numeric in _numeric(table)) + "|"
    lines = [f"**{escaped(table.title)}**", "", row(table.header), rule, *map(row, table.rows)]
    return "\n".join([*lines, *(["", escaped(table.note)] if table.note else []), ""])


def as_latex(table: Table) -> str:
    """A `tabular` alone, to be `\\input` where its caption is."""

    def escaped(entry: Entry) -> str:
        text = unicode_to_latex(one_line(entry), unknown_char_warning=False)
        # In the default font encoding | is a dash, and -- is one in any.
        return str(re.sub("-(?=-)", "-{}", text).replace("|", r"\textbar{}"))

    def row(entries: Sequence[Entry]) -> str:
        # The braces keep a leading [ or * from joining the line break before it.
        return "{}" + " & ".join(map(escaped, entries)) + r" \\"

    alignment = "".join("r" if numeric else "l" for numeric in _numeric(table))
    lines = [
        f"% {one_line(table.title)}. {table.note}".rstrip(),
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
