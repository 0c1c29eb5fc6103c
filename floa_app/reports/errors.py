"""Where a model errs, from a run's `errors.json`."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np

from floa_app.reports.contents import Item, Plot
from floa_app.reports.drawing import (
    Drawing,
    heat_map,
    label_axes,
    label_height,
    sheet,
    small_multiples,
    widest,
    write_in_cell,
)
from floa_app.reports.entries import NOT_APPLICABLE, Entry, Number, Table
from floa_app.runs.folder import Line

_MOST_MISTAKES = 10
_MOST_DRAWN, _MOST_NUMBERED = 40, 12


def items(found: Line) -> Iterator[Item]:
    if "counts" in found:
        classes = found["classes"]
        classes += map(str, range(len(classes), 1 + max(said for _, said, _ in found["counts"])))
        yield _by_class(classes, found["counts"])
        if (mistakes := _mistakes(classes, found["counts"])).rows:
            yield mistakes
        if len(classes) <= _MOST_DRAWN:
            yield Plot("confusion", "", partial(_confusion, classes, found["counts"]))
    elif "targets" in found:
        rows = [[own["name"], _number(own["mean-error"], 3)] for own in found["targets"]]
        yield Table("errors", "In each target's own units", ["target", "mean error"], rows)
        yield Plot("predicted", "On the line, it is right", partial(_scatter, found["targets"]))


def _by_class(classes: list[str], counts: list[list[int]]) -> Table:
    actual: Counter[int] = Counter()
    said: Counter[int] = Counter()
    right = Counter({real: count for real, guess, count in counts if real == guess})
    for real, guess, count in counts:
        actual[real] += count
        said[guess] += count
    return Table(
        "classes",
        "Classes, the least often found first",
        ["class", "test examples", "found (recall, %)", "right when predicted (precision, %)"],
        [
            [classes[k], Number(actual[k], 0), *(_share(right[k], n[k]) for n in (actual, said))]
            for k in sorted(
                range(len(classes)), key=lambda k: right[k] / actual[k] if actual[k] else 2
            )
        ],
    )


def _mistakes(classes: list[str], counts: list[list[int]]) -> Table:
    wrong = sorted((own for own in counts if own[0] != own[1]), key=lambda own: -own[2])
    rows: list[list[Entry]] = [
        [classes[real], classes[said], Number(count, 0)]
        for real, said, count in wrong[:_MOST_MISTAKES]
    ]
    return Table("mistakes", "The commonest mistakes", ["is", "is taken for", "examples"], rows)


def _confusion(classes: list[str], counts: list[list[int]]) -> Drawing:
    matrix = np.zeros((len(classes), len(classes)), int)
    for real, said, count in counts:
        matrix[real, said] = count
    shares = 100 * matrix / matrix.sum(axis=1, keepdims=True).clip(min=1)
    is_numbered = len(classes) <= _MOST_NUMBERED
    least = widest([str(matrix.max())]) if is_numbered else 0
    margin = widest(classes) + 0.8
    figure = sheet(margin + len(classes) * max(least, 0.1), 1)
    room = (figure.get_figwidth() - margin) / len(classes)
    side = max(1.6, len(classes) * min(room, 0.25))
    figure.set_figheight(side + label_height(classes, room) + 0.25)
    axes = figure.subplots()
    mesh = heat_map(axes, shares, classes, classes, room, cmap="Blues", vmin=0, vmax=100)
    axes.set(xlabel="Predicted", ylabel="True class")
    figure.colorbar(mesh, label="Share of the true class (%)", aspect=30)
    for real, said, count in counts if is_numbered else []:
        write_in_cell(axes, mesh, real, said, str(count))
    points = [(classes[real], classes[said], n, shares[real, said]) for real, said, n in counts]
    return Drawing(figure, ["true class", "predicted", "examples", "share (%)"], points)


def _scatter(targets: list[Line]) -> Drawing:
    figure, every = small_multiples([own["name"] for own in targets], aspect=0.8, share=False)
    for axes, own in zip(every, targets, strict=True):
        axes.plot(own["actual"], np.array(own["predicted"], float), ".", alpha=0.4)
        axes.axline((own["actual"][0],) * 2, slope=1, color="grey", linewidth=0.8)
    label_axes(figure, every, "True", "Predicted")
    points = [
        (own["name"], *pair)
        for own in targets
        for pair in zip(own["actual"], own["predicted"], strict=True)
    ]
    return Drawing(figure, ["target", "true", "predicted"], points)


def _share(part: int, whole: int) -> Entry:
    return _number(100 * part / whole if whole else None, 1)


def _number(value: float | None, digits: int) -> Entry:
    return NOT_APPLICABLE if value is None else Number(value, digits)
