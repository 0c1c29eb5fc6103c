"""The picture that a run leaves."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from floa_app.runs.folder import Line
from floa_app.runs.summary import evaluation_in

_LABELS = {
    "accuracy": "Test accuracy (%)",
    "r2": "Test R²",
    "perplexity": "Test perplexity",
    "root-accuracy": "Accuracy on the root data (%)",
    "root-r2": "R² on the root data",
    "root-perplexity": "Perplexity on the root data",
    "loss": "Test loss",
}


def plot_run(lines: Sequence[Line], path: Path) -> None:
    figure = Figure(figsize=(7, 5))
    figure.subplots_adjust(0.1, 0.1, 0.97, 0.97, hspace=0.1)
    quality, weight = figure.subplots(2, sharex=True)
    evaluated = list(filter(evaluation_in, lines))
    name = next((key for line in evaluated[-1:] for key in _LABELS if key in line), "accuracy")
    quality.plot(
        [line["round"] for line in evaluated], [line.get(name) for line in evaluated], marker="."
    )
    quality.set_ylabel(_LABELS[name])
    if "attacker-weight" in lines[0]:
        shares, label = [100 * line["attacker-weight"] for line in lines], "Attackers' weight (%)"
    else:  # a deployment does not know who attacks
        shares, label = (
            [100 * (1 - line["trusted"] / max(1, line["selected"])) for line in lines],
            "Refused (%)",
        )
    weight.plot([line["round"] for line in lines], shares, color="tab:red", marker=".")
    weight.set(xlabel="Round", ylabel=label, ylim=(-3, 103))
    for axes in (quality, weight):
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)
