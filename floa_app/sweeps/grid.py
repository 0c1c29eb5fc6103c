"""Axes of values, and the combinations of settings that they span."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from floa_app.settings.checking import canonical_key
from floa_app.settings.lists import options_text
from floa_app.settings.model import FIELDS
from floa_app.settings.reading import with_canonical_keys
from floa_app.support.errors import InputError, unknown

LARGEST_GRID = 100_000
SETTING_NAMES = frozenset(FIELDS)

Values = dict[str, Any]
Labels = dict[str, str]
Axis = dict[str, Values]
"""Each label with the settings that it stands for."""
Grid = dict[str, Axis]


@dataclass(frozen=True)
class Point:
    labels: Labels
    values: Values


def label_of(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return ",".join(map(label_of, value))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value).strip() or "-"


def describe_labels(labels: Mapping[str, str]) -> str:
    return ", ".join(f"{axis} = {label}" for axis, label in labels.items())


def read_grid(table: object, where: str) -> Grid:
    if not isinstance(table, dict):
        raise InputError(f"{where} must be a table, as in [{where}]")
    axes = with_canonical_keys(table.items())
    return {name: _read_axis(name, entries, f"{where}.{name}") for name, entries in axes.items()}


def _read_axis(name: str, entries: object, where: str) -> Axis:
    if isinstance(entries, dict):  # [grid.axis.label]
        if not all(isinstance(entry, dict) for entry in entries.values()):
            raise InputError(f"{where} must be a list, or a table of named variants")
        entries = [{"name": label, **entry} for label, entry in entries.items()]
    axis: Axis = {}
    for entry in entries if isinstance(entries, list) else [entries]:
        if isinstance(entry, dict):
            values = with_canonical_keys(entry.items())
            if "name" not in values:
                raise InputError(f'a variant in {where} needs a name: {{ name = "…", … }}')
            label = label_of(values.pop("name"))
        elif name in SETTING_NAMES:
            label, values = label_of(entry), {name: entry}
        else:
            raise InputError(f"{where}: {unknown('setting', name, SETTING_NAMES)}")
        if label in axis:
            raise InputError(f"{where} has {label!r} twice")
        axis[label] = values
    return axis


def narrowed(grid: Grid, name: str, text: str) -> Grid:
    """The grid with only the labels that `text` lists. A setting's axis takes new values too."""
    axis = grid[name]
    labels = [text] if text in axis or "=" in text else [p.strip() for p in text.split(",")]
    if name not in SETTING_NAMES and (strangers := [own for own in labels if own not in axis]):
        raise unknown(name, strangers[0], axis)
    return grid | {name: {label: axis.get(label, {name: label}) for label in labels}}


def require_few(cells: int) -> None:
    if cells > LARGEST_GRID:
        raise InputError(f"the grid has {cells:,} cells, and may have {LARGEST_GRID:,} at most")


def points(grid: Grid) -> Iterator[Point]:
    require_few(math.prod(map(len, grid.values())))
    for combination in itertools.product(*(axis.items() for axis in grid.values())):
        values: Values = {}
        for _, own in combination:
            if twice := [key for key in own if key in values and not _holds_options(key)]:
                raise InputError(f"two axes of the grid set {twice[0]}")
            values = overlaid(values, own)
        yield Point(dict(zip(grid, (label for label, _ in combination), strict=True)), values)


def overlaid(values: Mapping[str, Any], more: Mapping[str, Any]) -> Values:
    """Options add up, so that one axis may set one option and another axis another."""
    joined = {
        key: f"{options_text(values[key])} {options_text(value)}".strip()
        for key, value in more.items()
        if key in values and _holds_options(key)
    }
    return {**values, **more, **joined}


def _holds_options(key: str) -> bool:
    return canonical_key(key).endswith("-options")
