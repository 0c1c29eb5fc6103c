"""Figures that compare the rows and columns of a panel."""

import json
from collections.abc import Sequence

import numpy as np
import safetensors
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from floa_app.reports.drawing import add_legend, heat_map, line_style, note_gaps, small_multiples
from floa_app.reports.entries import Gap, Number, entry_of, gap_in
from floa_app.reports.measures import Measure
from floa_app.reports.panels import Group, Panel, number_in

_SEEDS_FOR_A_BOX = 5
_MOST_NAMED_CLASSES = 20
_WIDE_RANGE = 1000


def curves(panel: Panel, measure: Measure) -> Figure | None:
    """The mean by round, in a band from the lowest seed to the highest."""
    figure, every = small_multiples(list(panel.columns.values()))
    drawn = []
    for axes, column in zip(every, panel.columns, strict=True):
        groups = dict(enumerate(panel.column(column)))
        for number, group in groups.items():
            # A lone run that failed still shows how far it came.
            if group and (len(group) == 1 or not gap_in(group)):
                rounds, values = _by_round(group, measure)
                if np.isfinite(values).any():
                    style, marker = line_style(number), "o" if len(rounds) == 1 else ""
                    axes.plot(rounds, values.mean(axis=0), linewidth=1, marker=marker, **style)
                    band = values.min(axis=0), values.max(axis=0)
                    axes.fill_between(rounds, *band, color=style["color"], alpha=0.15, linewidth=0)
                    drawn.append(values[np.isfinite(values)])
        note_gaps(axes, [name for k, name in enumerate(panel.rows.values()) if gap_in(groups[k])])
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.grid(alpha=0.25)
    if not drawn:
        return None
    values = np.concatenate(drawn)
    if measure.key in ("loss", "divergence") and values.max() > _WIDE_RANGE * values.min() > 0:
        every[0].set_yscale("log")
        every[0].yaxis.set_major_formatter("{x:g}")
    for axes in every[-3:]:
        axes.set_xlabel("Round")
    figure.supylabel(measure.title, fontsize=9)
    add_legend(figure, list(panel.rows.values()))
    return figure


def _by_round(group: Group, measure: Measure) -> tuple[list[int], np.ndarray]:
    seeds = [
        {line["round"]: line[measure.key] for line in own.rounds if measure.key in line}
        for own in group
    ]
    rounds = sorted(set().union(*seeds))
    values = np.array([[own.get(round_) for round_ in rounds] for own in seeds], dtype=float)
    return rounds, measure.factor * values


def matrix(panel: Panel, measure: Measure) -> Figure | None:
    if len(panel.rows) < 2 or len(panel.columns) < 2:
        return None
    entries = [[entry_of(group, measure) for group in panel.row(row)] for row in panel.rows]
    values = np.array([[getattr(entry, "mean", np.nan) for entry in row] for row in entries])
    if np.isnan(values).all():
        return None
    size = max(5, 2.6 + 0.62 * len(panel.columns)), 1.5 + 0.24 * len(panel.rows)
    figure = Figure(figsize=size, layout="constrained")
    axes, colours = (
        figure.subplots(),
        "viridis_r" if measure.higher_is_better is False else "viridis",
    )
    names = list(panel.rows.values()), list(panel.columns.values())
    image = heat_map(axes, values, *names, cmap=colours)
    for (down, across), value in np.ndenumerate(values):
        entry = entries[down][across]
        if isinstance(entry, Number):
            dark = sum(image.cmap(image.norm(value))[:2]) < 0.85
            text = str(Number(entry.mean, entry.digits)) + ("\nfailed" if entry.failed else "")
            colour = "white" if dark else "black"
        else:
            text, colour = entry.split()[0], "firebrick" if isinstance(entry, Gap) else "black"
        axes.text(across, down, text, ha="center", va="center", fontsize=8, color=colour)
    axes.set(xlabel=", ".join(panel.column_axes), ylabel=", ".join(panel.row_axes))
    axes.set_title(measure.title)
    return figure


def trend(panel: Panel, measure: Measure) -> Figure | None:
    """The measure against the columns, if they are numbers. Crosses are the paper's figures."""
    numbers = [number_in(place[0]) if len(place) == 1 else None for place in panel.columns]
    if len(numbers) < 2 or None in numbers:
        return None
    positions = np.array(numbers, dtype=float)
    order = positions.argsort()
    figure, (axes,) = small_multiples([""], height=3.4)
    for number, row in enumerate(panel.rows):
        entries = [entry_of(group, measure, with_paper=True) for group in panel.row(row)]
        means, deviations, papers = (
            np.array([getattr(entry, part, None) for entry in entries], dtype=float)[order]
            for part in ("mean", "deviation", "paper")
        )
        style = line_style(number)
        axes.errorbar(positions[order], means, deviations, marker="o", markersize=3, **style)
        axes.plot(positions[order], papers, "x", color=style["color"])
    note_gaps(axes, [name for row, name in panel.rows.items() if any(map(gap_in, panel.row(row)))])
    axes.set(xlabel=panel.column_axes[0], ylabel=measure.title)
    axes.grid(alpha=0.25)
    add_legend(figure, list(panel.rows.values()))
    return figure


def boxes(panel: Panel, measure: Measure) -> Figure | None:
    if max(map(len, panel.groups.values())) < _SEEDS_FOR_A_BOX:
        return None
    figure, every = small_multiples(list(panel.columns.values()), 1.2 + 0.3 * len(panel.rows))
    for axes, column in zip(every, panel.columns, strict=True):
        groups = panel.column(column)
        whole = [g if isinstance(entry_of(g, measure), Number) else [] for g in groups]
        values = [[measure.of(own) or 0.0 for own in group] for group in whole]
        axes.boxplot(values, orientation="horizontal", manage_ticks=False, widths=0.6)
        axes.set_yticks(range(1, len(values) + 1), panel.rows.values())
        axes.set(xlabel=measure.title, ylim=(len(values) + 0.5, 0.5))
        note_gaps(axes, [n for n, g in zip(panel.rows.values(), groups, strict=True) if gap_in(g)])
    return figure


def by_class(panel: Panel) -> Figure | None:
    means = {place: _class_means(group) for place, group in panel.groups.items()}
    if not (count := max(map(len, means.values()))):
        return None
    widest = panel.groups[max(means, key=lambda place: len(means[place]))]
    alike = {len(own) for own in means.values()} <= {0, count}
    names = (alike and _class_names(widest)) or list(map(str, range(count)))
    figure, every = small_multiples(list(panel.columns.values()), 1.2 + 0.17 * len(panel.rows))
    for axes, column in zip(every, panel.columns, strict=True):
        values = np.full((len(panel.rows), count), np.nan)
        for down, row in enumerate(panel.rows):
            own = means.get((row, column), [])
            values[down, : len(own)] = own
            if gap := gap_in(panel.groups.get((row, column), [])):
                axes.text(0, down, gap, va="center", color="firebrick", fontsize=7)
        shown = names if count <= _MOST_NAMED_CLASSES else []
        image = heat_map(axes, values, list(panel.rows.values()), shown, vmin=0, vmax=100)
    figure.colorbar(image, ax=every, label="Test accuracy (%)", aspect=40)
    return figure


def _class_means(group: Group) -> Sequence[float]:
    seeds = [own.summary.get("class-accuracy") or [] for own in group]
    if gap_in(group) or len(set(map(len, seeds))) > 1:
        return []
    return list(np.array(seeds, dtype=float).mean(axis=0))


def _class_names(group: Group) -> list[str]:
    folder = group[0].folder
    if folder is None or not (folder.path / "model.safetensors").exists():
        return []
    with safetensors.safe_open(folder.path / "model.safetensors", "pt") as file:
        return list(map(str, json.loads(file.metadata()["floa"])["classes"]))
