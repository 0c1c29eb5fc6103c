"""Plots that compare the rows of a panel, each in its own look, with the spread over seeds."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from floa_app.reports.drawing import (
    COLUMN,
    LINE,
    Drawing,
    add_legend,
    label_axes,
    note_gaps,
    short,
    small_multiples,
    widest,
)
from floa_app.reports.entries import Number, entry_of, gap_in
from floa_app.reports.heat_maps import entries_of
from floa_app.reports.measures import Measure
from floa_app.reports.panels import Facet, Group, number_in

_SEEDS_FOR_A_BOX = 5
_WIDE_RANGE = 1000
_MARKERS_ON_A_LINE = 4
_MOST_LINES_IN_A_COLUMN = 10


def curves(panel: Facet, measure: Measure) -> Drawing | None:
    """The mean by round, in a band from the lowest seed to the highest."""
    figure, every = _plots_of_lines(panel, list(panel.columns.values()))
    points: list[tuple[Any, ...]] = []
    for axes, (column, title) in zip(every, panel.columns.items(), strict=True):
        groups = dict(zip(panel.rows.values(), panel.column(column), strict=True))
        for number, (name, group) in enumerate(groups.items()):
            # A lone run that failed still shows how far it came.
            if not group or (len(group) > 1 and gap_in(group)):
                continue
            rounds, values = _by_round(group, measure)
            if not np.isfinite(values).any():
                continue
            mean, lowest, highest = values.mean(axis=0), values.min(axis=0), values.max(axis=0)
            # Each line has its markers at other rounds, so that lines which coincide both show.
            step = max(1, len(rounds) // _MARKERS_ON_A_LINE)
            look, marked = panel.looks[name], (number * step // len(groups), step)
            axes.plot(rounds, mean, markevery=marked, **look.line)
            axes.fill_between(rounds, lowest, highest, color=look.colour, alpha=0.15, linewidth=0)
            spread = values.std(axis=0, ddof=1) if len(group) > 1 else [None] * len(rounds)
            by_round = zip(rounds, mean, spread, lowest, highest, strict=True)
            points += [(name, title, len(group), *own) for own in by_round]
        note_gaps(axes, [name for name, group in groups.items() if gap_in(group)])
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5], integer=True, min_n_ticks=1))
    if not points:
        return None
    if measure.key in ("loss", "divergence"):
        _fit_scale(every[0], np.array([point[-2:] for point in points]))
    label_axes(figure, every, "Round", measure.title)
    add_legend(figure, panel.looks)
    header = [*panel.axis_names, "seeds", "round", "mean", "sd", "lowest", "highest"]
    return Drawing(figure, header, points)


def _plots_of_lines(panel: Facet, titles: list[str]) -> tuple[Figure, list[Axes]]:
    is_crowded = len(panel.rows) > _MOST_LINES_IN_A_COLUMN
    figure, every = small_multiples(titles, COLUMN - 0.2) if is_crowded else small_multiples(titles)
    for axes in every:
        axes.grid(color="0.9")
        axes.set_axisbelow(True)
    return figure, every


def _by_round(group: Group, measure: Measure) -> tuple[list[int], np.ndarray]:
    seeds = [
        {line["round"]: line[measure.key] for line in own.rounds if measure.key in line}
        for own in group
    ]
    rounds = sorted(set().union(*seeds))
    values = np.array([[own.get(round_) for round_ in rounds] for own in seeds], dtype=float)
    return rounds, measure.factor * values


def _fit_scale(axes: Axes, values: np.ndarray) -> None:
    finite = values[np.isfinite(values)]
    if finite.size and finite.max() > _WIDE_RANGE * finite.min() > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")


def trend(panel: Facet, measure: Measure) -> Drawing | None:
    """The measure against the columns, if they are numbers. Crosses are the paper's figures."""
    numbers = [number_in(place[0]) if len(place) == 1 else None for place in panel.columns]
    if len(numbers) < 2 or None in numbers:
        return None
    positions = np.array(numbers, dtype=float)
    order = positions.argsort()
    figure, (axes,) = _plots_of_lines(panel, [""])
    for row, name in panel.rows.items():
        entries = [entry_of(group, measure, with_paper=True) for group in panel.row(row)]
        means, deviations, papers = (
            np.array([getattr(entry, part, None) for entry in entries], dtype=float)[order]
            for part in ("mean", "deviation", "paper")
        )
        look = panel.looks[name]
        axes.errorbar(positions[order], means, deviations, elinewidth=0.6, **look.line)
        axes.plot(positions[order], papers, "x", color=look.colour)
    note_gaps(axes, [name for row, name in panel.rows.items() if any(map(gap_in, panel.row(row)))])
    if panel.column_axes[0] == "attack-fraction":
        axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    label_axes(figure, [axes], panel.column_axes[0], measure.title)
    add_legend(figure, panel.looks)
    return Drawing(figure, *entries_of(panel, measure))


def boxes(panel: Facet, measure: Measure) -> Drawing | None:
    """Each seed's value as a point, over a box from the lower quartile to the upper."""
    if max(map(len, panel.groups.values())) < _SEEDS_FOR_A_BOX:
        return None
    names = list(panel.rows.values())
    height, margin = 0.3 + 1.2 * LINE * len(names), widest(names) + 0.1
    figure, every = small_multiples(list(panel.columns.values()), 1.1, height, margin)
    points = []
    for axes, (column, title) in zip(every, panel.columns.items(), strict=True):
        groups = dict(zip(names, panel.column(column), strict=True))
        for down, (name, group) in enumerate(groups.items()):
            if not isinstance(entry_of(group, measure), Number):
                continue
            values, look = [measure.of(own) or 0.0 for own in group], panel.looks[name]
            axes.boxplot(
                values,
                positions=[down],
                widths=0.6,
                whis=(0, 100),
                orientation="horizontal",
                manage_ticks=False,
                medianprops={"color": "black"},
                boxprops={"color": "grey"},
                whiskerprops={"color": "grey"},
                showcaps=False,
            )
            axes.plot(values, [down] * len(values), **look.point)
            points += [
                (name, title, r.settings.run.seed, v) for r, v in zip(group, values, strict=True)
            ]
        axes.set_yticks(range(len(names)), map(short, names))
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.locator_params("x", nbins=4)
        note_gaps(axes, [name for name, group in groups.items() if gap_in(group)])
    label_axes(figure, every, measure.title)
    return Drawing(figure, [*panel.axis_names, "seed", measure.title], points)
