"""From a file to a frame with tidy column names. Its index is each row's number in the file."""

import csv
import gzip
import io
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd

from floa_app.data.tables.headers import Header, tidy
from floa_app.settings.given import Given, Source
from floa_app.support.errors import InputError, blame
from floa_app.support.memory import require_memory

LARGEST_FILE = 2**30
"""Bytes, before and after unpacking. A workbook may have a quarter, as it is slow to read."""
MOST_CELLS = 100_000_000

_DELIMITERS = ",;\t|"
_ROWS_ABOVE_THE_HEADER = 30
_CELLS_AT_ONCE = 200_000
_WIDE = 500
_MOST_OBJECTS = 10_000_000
_BYTES_A_CELL = 20  # beside its text, until it is an input


@dataclass(frozen=True)
class Sheet:
    path: Source
    frame: pd.DataFrame
    delimiter: str = ""
    titles: Mapping[str, str] = field(default_factory=dict)
    """Each column's name as the file spells it."""

    def with_frame(self, frame: pd.DataFrame) -> "Sheet":
        return replace(self, frame=frame)


def read_table(path: Source, header: Header, columns: Sequence[str] = ()) -> Sheet:
    """A file without a header needs `columns`."""
    with blame(str(path)):
        delimiter = ""
        _require_small(path.stat().st_size if isinstance(path, Path) else 0)
        if isinstance(path, Given):
            _require_small(cells=path.value.size)
            frame = path.value.set_axis(range(1, len(path.value) + 1))
        elif path.suffix.lower() == ".parquet":
            frame = _read_parquet(path)
        elif path.suffix.lower() == ".xlsx":
            frame = _read_workbook(path, header)
        else:
            frame, delimiter = _read_text(path, header, columns)
        titles = {tidy(name): str(name).strip() for name in frame.columns}
        return Sheet(path, _without_blanks(frame), delimiter, titles)


def _require_small(size: int = 0, cells: int = 0) -> None:
    if size > LARGEST_FILE or cells > MOST_CELLS:
        raise InputError(
            f"a table may have {LARGEST_FILE // 2**20:,} MiB and {MOST_CELLS:,} cells at most, "
            "and a workbook a quarter of that size"
        )
    require_memory(2 * size + _BYTES_A_CELL * cells, "this table", "leave out rows or columns")


def _read_parquet(path: Path) -> pd.DataFrame:
    from pyarrow.parquet import read_metadata

    about = read_metadata(path)
    unpacked = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
    _require_small(unpacked, about.num_rows * about.num_columns)
    return pd.read_parquet(path).set_axis(range(1, about.num_rows + 1))


def _read_workbook(path: Path, header: Header) -> pd.DataFrame:
    with zipfile.ZipFile(path) as archive:
        _require_small(4 * sum(member.file_size for member in archive.infolist()))
    sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False)
    tops = {
        name: sheet.head(_ROWS_ABOVE_THE_HEADER).to_numpy().tolist()
        for name, sheet in sheets.items()
    }
    found = {name: row for name, top in tops.items() if (row := header.row_in(top)) is not None}
    if not found:
        raise header.absent(next(iter(tops.values())))
    if len(found) > 1:
        raise InputError(
            f"the sheets {', '.join(map(repr, found))} all have the {header.kind}; keep one"
        )
    ((name, row),) = found.items()
    frame = sheets[name].iloc[row + 1 :].set_axis(sheets[name].iloc[row], axis=1)
    return frame.set_axis(frame.index + 1)


def _read_text(path: Path, header: Header, columns: Sequence[str]) -> tuple[pd.DataFrame, str]:
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        content = file.read(LARGEST_FILE + 1)
    _require_small(len(content))
    try:
        content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"byte {error.start} is not UTF-8; save the file as UTF-8") from None
    lines = list(islice(_lines(content), _ROWS_ABOVE_THE_HEADER))
    records = {d: [_record(lines, k, d) for k in range(len(lines))] for d in _DELIMITERS}
    tops = {d: [cells for cells, _ in own] for d, own in records.items()}
    headed = [
        (len(top[row]), row, d)
        for d, top in tops.items()
        if (row := header.row_in(top)) is not None
    ]
    if headed:
        _, row, delimiter = max(headed, key=lambda own: (*own[:2], own[0] > 1 or own[2] == ";"))
        return _parse(content, delimiter, *records[delimiter][row]), delimiter
    if columns:
        first = next((n for n, line in enumerate(lines) if line.strip() and line[0] != "|"), 0)
        delimiter = "," if "," in "".join(lines[first : first + 1]) else " "
        return _parse(content, delimiter, columns, first), delimiter
    raise header.absent(max(tops.values(), key=lambda top: sum(map(len, top))))


def _lines(content: bytes) -> TextIO:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig")


def _record(lines: Sequence[str], start: int, delimiter: str) -> tuple[list[str], int]:
    """The cells from this line on, and the line after them: a quoted cell may hold a line break."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        return next(reader, []), start + reader.line_num
    except csv.Error:  # too long a cell: a wide row by the wrong delimiter, or for `_rows` to name
        return [], start + 1


def _parse(content: bytes, delimiter: str, header: Sequence[str], skipped: int) -> pd.DataFrame:
    _require_small(len(content), cells := content.count(delimiter.encode()))
    width = max(k for k, name in enumerate(header) if tidy(name)) + 1
    rows = _rows(islice(_lines(content), skipped, None), delimiter, width, skipped)
    # A piece at a time, since pandas keeps text in an eighth of the room if it has Arrow.
    # Then each column is an array of its own, which for thousands of them takes too long.
    dtype = object if width > _WIDE and cells <= _MOST_OBJECTS else str
    pieces = []
    while piece := dict(islice(rows, max(100, _CELLS_AT_ONCE // width))):
        pieces.append(pd.DataFrame(np.array([*piece.values()], object), list(piece), dtype=dtype))
    frame = pd.concat(pieces) if pieces else pd.DataFrame(columns=range(width))
    return frame.set_axis(list(header[:width]), axis=1)


def _rows(
    lines: Iterator[str], delimiter: str, width: int, skipped: int
) -> Iterator[tuple[int, list[str]]]:
    # pandas would fill a short row with blanks, and shift a long one's values, without a word.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            if not any(map(str.strip, row)):
                continue
            if len(row) < width or "".join(row[width:]).strip():
                raise csv.Error(f"it has {len(row)} cells for {width} columns")
            yield skipped + reader.line_num, row[:width]
    except csv.Error as error:
        long = f"a cell has over {csv.field_size_limit():,} characters, or a quote is left open"
        cause = long if "field limit" in str(error) else error
        raise InputError(f"row {skipped + reader.line_num}: {cause}") from None


def _without_blanks(frame: pd.DataFrame) -> pd.DataFrame:
    """Drop empty rows, and columns without a name, such as the row numbers that pandas writes."""
    frame = frame.set_axis([tidy(name) for name in frame.columns], axis=1)
    frame = frame.loc[
        :, [bool(name) and not name.startswith("unnamed: ") for name in frame.columns]
    ]
    if frame.columns.has_duplicates:
        raise InputError(f"two columns are called {frame.columns[frame.columns.duplicated()][0]!r}")
    blank = frame.index
    for name in frame.columns:
        cells = frame[name].loc[blank]
        blank = blank[cells.isna() | cells.isin(["", " "])]
        if blank.empty:
            break
    if len(blank) == len(frame):
        raise InputError("it has no rows below its header")
    return frame.drop(blank) if len(blank) else frame
