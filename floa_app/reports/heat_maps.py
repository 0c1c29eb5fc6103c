"""A panel as coloured cells. Lightness alone orders the colours, so they read in grey."""

import json
from collections.abc import Sequence

import numpy as np
import safetensors

from floa_app.reports.drawing import (
    ALARM,
    LINE,
    SMALL,
    Drawing,
    heat_map,
    label_height,
    sheet,
    short,
    small_multiples,
    widest,
    write_in_cell,
)
from floa_app.reports.entries import Entry, Number, entry_of, gap_in, number_of
from floa_app.reports.measures import Measure
from floa_app.reports.panels import Facet, Group

_MOST_NAMED_CLASSES = 20
_MOST_TALL_ROWS, _MOST_WIDE_COLUMNS = 12, 3
_COLOUR_BAR = 0.45


def entries_of(panel: Facet, measure: Measure) -> tuple[list[str], list[Sequence[object]]]:
    """The header and the rows of a figure that shows each entry of the panel."""
    rows: list[Sequence[object]] = []
    for row, name in panel.rows.items():
        for title, group in zip(panel.columns.values(), panel.row(row), strict=True):
            entry = entry_of(group, measure)
            found = (entry.mean, entry.deviation) if isinstance(entry, Number) else (None, None)
            note = entry.failed if isinstance(entry, Number) else entry
            if group:
                rows.append((name, title, len(group), *found, group[0].paper, note))
    return [*panel.axis_names, "seeds", "mean", "sd", "paper", "note"], rows


def matrix(panel: Facet, measure: Measure) -> Drawing | None:
    if len(panel.rows) < 2 or len(panel.columns) < 2:
        return None
    entries = [[entry_of(group, measure) for group in panel.row(row)] for row in panel.rows]
    values = np.array([[getattr(entry, "mean", np.nan) for entry in row] for row in entries])
    if np.isnan(values).all():
        return None
    is_tall = len(panel.rows) <= _MOST_TALL_ROWS and len(panel.columns) > _MOST_WIDE_COLUMNS
    texts = [[_cell_text(entry, is_tall) for entry in row] for row in entries]
    cells = [text.splitlines() for row in texts for text in row]
    rows, columns = list(panel.rows.values()), list(panel.columns.values())
    margin, least = widest(rows) + 0.1, widest({line for own in cells for line in own})
    figure = sheet(margin + (least + 0.03) * len(columns), 1)
    room = (figure.get_figwidth() - margin) / len(columns)
    has_numbers = room >= 0.9 * least
    height = len(rows) * (0.05 + 0.11 * (max(map(len, cells)) if has_numbers else 1))
    figure.set_figheight(max(height, 0.6) + label_height(columns, room) + 0.45)
    axes = figure.subplots()
    colours = "Blues_r" if measure.higher_is_better is False else "Blues"
    mesh = heat_map(axes, values, rows, columns, room, cmap=colours, edgecolor="white", lw=0.6)
    if has_numbers:
        for down, across in np.ndindex(values.shape):
            write_in_cell(axes, mesh, down, across, texts[down][across])
    else:
        figure.colorbar(mesh)
    axes.set_xlabel(short(panel.axis_names[1]))
    figure.suptitle(short(measure.title), fontsize="medium")
    return Drawing(figure, *entries_of(panel, measure))


def _cell_text(entry: Entry, is_tall: bool) -> str:
    if not isinstance(entry, Number):
        return entry.split()[0]
    shown = str(Number(entry.mean, entry.digits, entry.deviation)).replace("± ", "±")
    shown += " failed" if entry.failed else ""
    return shown.replace(" ", "\n") if is_tall else shown


def by_class(panel: Facet) -> Drawing | None:
    found = {place: _class_accuracies(group) for place, group in panel.groups.items()}
    if not (count := max(map(len, found.values()))):
        return None
    fullest = panel.groups[max(found, key=lambda place: len(found[place]))]
    alike = {len(own) for own in found.values()} <= {0, count}
    classes = (alike and _class_names(fullest)) or list(map(str, range(count)))
    rows, shown = list(panel.rows.values()), classes if count <= _MOST_NAMED_CLASSES else []
    figure, every = small_multiples(
        list(panel.columns.values()),
        width=max(1.0, 0.1 * len(shown)),
        height=max(0.7, LINE * len(rows)) + label_height(shown, 0.1),
        margin=widest(rows) + _COLOUR_BAR + 0.1,
        aspect=0,
    )
    points = []
    for axes, (column, title) in zip(every, panel.columns.items(), strict=True):
        values = np.full((len(rows), count), np.nan)
        for down, (row, name) in enumerate(panel.rows.items()):
            for across, own in enumerate(found.get((row, column), [])):
                values[down, across] = own.mean
                points.append((name, title, classes[across], own.mean, own.deviation))
            if gap := gap_in(panel.groups.get((row, column), [])):
                axes.text(0, down, gap, va="center", color=ALARM, fontsize=SMALL, in_layout=False)
        mesh = heat_map(axes, values, rows, shown, 0.1, cmap="cividis", vmin=0, vmax=100)
    figure.colorbar(mesh, ax=every, label="Test accuracy (%)", aspect=12 * figure.get_figheight())
    return Drawing(figure, [*panel.axis_names, "class", "mean", "sd"], points)


def _class_accuracies(group: Group) -> list[Number]:
    seeds = [own.summary.get("class-accuracy") or [] for own in group]
    if gap_in(group) or len(set(map(len, seeds))) > 1:
        return []
    return [
        Number(np.nan, 1) if None in own else number_of(own, 1) for own in zip(*seeds, strict=True)
    ]


def _class_names(group: Group) -> list[str]:
    folder = group[0].folder
    if folder is None or not (folder.path / "model.safetensors").exists():
        return []
    with safetensors.safe_open(folder.path / "model.safetensors", "pt") as file:
        return list(map(str, json.loads(file.metadata()["floa"])["classes"]))
