"""Results arranged in rows and columns, with a panel for each combination of the other axes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from floa_app.reports.entries import Gap, Number, entry_of
from floa_app.reports.looks import Look, looks_of
from floa_app.reports.measures import Measure
from floa_app.reports.results import Reported, Results
from floa_app.sweeps.grid import describe_labels

Place = tuple[str, ...]
Group = list[Reported]
"""The seeds of one setting."""


@dataclass
class Facet:
    title: str
    row_axes: Sequence[str]
    column_axes: Sequence[str]
    groups: dict[tuple[Place, Place], Group] = field(default_factory=dict)
    rows: dict[Place, str] = field(default_factory=dict)
    columns: dict[Place, str] = field(default_factory=dict)
    cases: dict[tuple[Place, Place], dict[str, Group]] = field(default_factory=dict)
    """All that was tried for each entry, by name. `groups` has the worst of them."""
    looks: dict[str, Look] = field(default_factory=dict)
    """By the rows' names."""

    @property
    def axis_names(self) -> list[str]:
        return [", ".join(self.row_axes) or "row", ", ".join(self.column_axes) or "column"]

    def row(self, row: Place) -> list[Group]:
        return [self.groups.get((row, column), []) for column in self.columns]

    def column(self, column: Place) -> list[Group]:
        return [self.groups.get((row, column), []) for row in self.rows]


def panels_of(results: Results, main: Measure) -> list[Facet]:
    rows, columns = _arrangement(results)
    others = [name for name in results.axes if name not in (*rows, *columns, *_unshown(results))]
    panels: dict[Place, Facet] = {}
    strategies: dict[str, set[str]] = {}
    for result in sorted(results.all, key=lambda own: _order(own, columns, results)):
        row, column, place = (tuple(result.labels[a] for a in s) for s in (rows, columns, others))
        title = describe_labels(dict(zip(others, place, strict=True)))
        panel = panels.setdefault(place, Facet(title, rows, columns))
        case = " ".join(_word(axis, result.labels[axis], True) for axis in results.folded)
        panel.cases.setdefault((row, column), {}).setdefault(case, []).append(result)
        panel.rows[row], panel.columns[column] = _name(rows, row), _name(columns, column)
        strategies.setdefault(panel.rows[row], set()).add(str(result.settings.defence.strategy))
    looks = looks_of(strategies)
    for panel in panels.values():
        panel.looks = {name: looks[name] for name in panel.rows.values()}
        panel.groups = {at: own[worst_case(own, main)] for at, own in panel.cases.items()}
    return list(panels.values())


def worst_case(cases: Mapping[str, Group], measure: Measure) -> str:
    """By the mean over seeds. A case without a figure could be the worst, so it stands for all."""

    def harm(name: str) -> float:
        entry = entry_of(cases[name], measure)
        if isinstance(entry, Number):
            return -entry.mean if measure.higher_is_better else entry.mean
        return math.inf if isinstance(entry, Gap) else -math.inf

    return max(cases, key=harm)


def _unshown(results: Results) -> list[str]:
    return ["seed", *results.folded]


def _arrangement(results: Results) -> tuple[list[str], list[str]]:
    rows, columns = (
        [name for name in results.layout.get(side, []) if name in results.axes]
        for side in ("rows", "columns")
    )
    free = [name for name in results.axes if name not in (*rows, *columns, *_unshown(results))]
    attacks: list[str] = [n for n in ("attack-fraction", "attack") if n in free and not columns]
    if not rows:
        rest = [name for name in free if name not in attacks]
        rows = ["strategy"] if "strategy" in rest else rest[:1]
    return rows, columns or attacks or [name for name in free if name not in rows][:1]


def _order(result: Reported, axes: Sequence[str], results: Results) -> list[int]:
    """As the sweep file lists them, with the `none` that stands for no attackers in front."""
    pairs = ((results.axes[name], result.labels[name]) for name in axes)
    return [labels.index(label) if label in labels else -1 for labels, label in pairs]


def number_in(label: str) -> float | None:
    try:
        return float(label)
    except ValueError:
        return None


def _name(axes: Sequence[str], place: Place) -> str:
    labels = dict(zip(axes, place, strict=True))
    if labels.get("attack-fraction") == "0" and labels.get("attack") == "none":
        labels = {k: v for k, v in labels.items() if k != "attack-fraction"}
    return " ".join(_word(axis, label, len(labels) > 1) for axis, label in labels.items())


def _word(axis: str, label: str, among_others: bool) -> str:
    if (number := number_in(label)) is None:
        return label
    if axis == "attack-fraction":
        return f"{100 * number:g}%"
    return f"{axis}={label}" if among_others else label
