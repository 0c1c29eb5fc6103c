"""Figures of a single cell."""

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import ListedColormap
from matplotlib.ticker import MaxNLocator

from floa_app.reports.drawing import COLUMN, PAGE, Drawing, heat_map, sheet, short, widest
from floa_app.reports.measures import Measure
from floa_app.reports.results import Reported
from floa_app.studies.bound.plot import bound_figure

_MOST_PIXELS = 1000
_MOST_MARKED = 20
_NARROWEST = 0.1


def trust(result: Reported) -> Drawing | None:
    """Each device's weight in each round, with those that ever attack in a block of their own."""
    lines = result.lines("audit.jsonl")
    if not lines:
        return None
    attackers = {line["device"] for line in lines if line.get("attacker")}
    others = {line["device"] for line in lines} - attackers
    name = "Honest" if "attacker" in lines[0] else "Devices"
    blocks = {n: sorted(own) for n, own in ((name, others), ("Attackers", attackers)) if own}
    names = {int(row["device"]): row["name"] for row in result.devices}
    labels = {n: [_label(device, names) for device in own] for n, own in blocks.items()}
    ticks = {n: range(0, len(own), -(-len(own) // 8)) for n, own in blocks.items()}
    figure = sheet(2.2 + widest(labels[n][k] for n in blocks for k in ticks[n]), 2.5)
    heights = [max(len(own), len(others | attackers) / 4) for own in blocks.values()]
    every = figure.subplots(len(blocks), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    last, top = lines[-1]["round"], np.quantile([line["weight"] for line in lines], 0.99)
    # Neither as pale as absence nor as dark as refusal, in grey too.
    blues = ListedColormap(colormaps["Blues"](np.linspace(0.25, 0.75, 64)))
    colours = blues.with_extremes(under="black", bad="white")
    for axes, (title, devices) in zip(every, blocks.items(), strict=True):
        height, width = min(len(devices), _MOST_PIXELS), min(last, _MOST_PIXELS)
        rows = {device: k * height // len(devices) for k, device in enumerate(devices)}
        weights = np.full((height, width), np.nan)
        for line in lines:
            if line["device"] in rows:
                weight = line["weight"] if line["score"] else -1
                weights[rows[line["device"]], (line["round"] - 1) * width // last] = weight
        image = axes.imshow(
            weights,
            aspect="auto",
            interpolation="nearest",
            extent=(0.5, last + 0.5, len(devices) - 0.5, -0.5),
            cmap=colours,
            vmin=0,
            vmax=top or 1,
        )
        axes.set_yticks(ticks[title], [short(labels[title][k]) for k in ticks[title]])
        axes.set_ylabel(title)
    every[-1].set_xlabel("Round")
    every[-1].xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    label = "Weight (black: refused; white: not selected)"
    figure.colorbar(image, ax=every, label=label, extend="min", aspect=30)
    header = ["round", "device", "name", "attacker", "weight", "refused"]
    points = (
        (
            *(line["round"], line["device"], names.get(line["device"]), line.get("attacker")),
            *(line["weight"], not line["score"]),
        )
        for line in lines
    )
    return Drawing(figure, header, points)


def progress(result: Reported, measure: Measure) -> Drawing:
    """One figure by round. Its axis is never so narrow that one test example looks like a leap."""
    points = [
        (own["round"], own[measure.key])
        for own in result.rounds
        if own.get(measure.key) is not None
    ]
    axes = (figure := sheet(COLUMN, 2.4)).subplots()
    axes.plot(*zip(*points, strict=True), marker="o" if len(points) < _MOST_MARKED else None)
    (low, high), least = axes.get_ylim(), _NARROWEST * (100 if "%" in measure.title else 1)
    axes.set(xlabel="Round", ylabel=measure.title, ylim=(min(low, high - least), high))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    return Drawing(figure, ["round", measure.key], points)


def _label(device: int, names: dict[int, str]) -> str:
    name = names.get(device, "")
    return str(device) if name in ("", f"device-{device}") else f"{device} {name}"


def importance(result: Reported) -> Drawing:
    found = result.summary["importance"]
    figure = sheet(PAGE, 2.1)
    values, *maps = figure.subplots(1, 3)
    points: list[tuple[object, ...]] = []
    for name, dash in (("honest", "-"), ("attackers", "--")):
        values.plot(found[name], dash, label=name)
        points += [(name, rank, None, value) for rank, value in enumerate(found[name])]
    values.set(title="Importance", xlabel="Parameters, by importance", yscale="log")
    values.yaxis.set_major_formatter("{x:g}")
    values.yaxis.set_minor_formatter("")
    values.legend()
    names = ["A" if attacks else "H" for attacks in found["attacks"]]
    step = -(-len(names) // _MOST_MARKED)
    shown = [name if k % step == 0 else "" for k, name in enumerate(names)]
    for axes, kind in zip(maps, ("critical", "all"), strict=True):
        cosines = np.array(found[f"{kind}-cosines"])
        mesh = heat_map(axes, cosines, shown, shown, 1, cmap="cividis", vmin=-1, vmax=1)
        axes.set(title=f"Cosines of {kind} parameters", xlabel="H: honest, A: attacker")
        points += [
            (f"{kind}-cosines", f"{names[one]}{one}", f"{names[other]}{other}", value)
            for (one, other), value in np.ndenumerate(cosines)
        ]
    figure.colorbar(mesh, ax=maps)
    return Drawing(figure, ["series", "x", "y", "value"], points)


def bound(result: Reported) -> Drawing:
    figure = bound_figure(found := result.summary["bound"])
    figure.set_size_inches(PAGE, 2.4)
    header = ["local-steps", "measured", "bound", "cost"]
    return Drawing(figure, header, [[row[key] for key in header] for row in found["rows"]])


BY_STUDY = {"run": trust, "importance": importance, "bound": bound}
