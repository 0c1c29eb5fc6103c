"""The bound beside the measured loss."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure


def bound_figure(result: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    loss, cost = figure.subplots(1, 2, sharex=True)
    steps, measured, bound, costs = (
        np.array([row[key] for row in result["rows"]], dtype=float)
        for key in ("local-steps", "measured", "bound", "cost")
    )
    loss.plot(steps, measured, marker="o", label="measured")
    loss.plot(
        steps,
        bound,
        marker="s",
        label="Theorem 1" if np.isfinite(bound).any() else "Theorem 1 gives no bound",
    )
    loss.set(ylabel="F(w) − F(w*)")
    cost.plot(steps, costs, marker="o", color="tab:green")
    cost.set(ylabel="H(τ), the bound's part that depends on τ", yscale="symlog")
    for axes in (loss, cost):
        axes.axvline(
            result["recommended-local-steps"], color="grey", linestyle=":", label="recommended"
        )
        axes.set(xscale="log", xlabel="Local steps τ")
        axes.grid(alpha=0.3)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    cost.yaxis.set_major_formatter("{x:g}")
    loss.legend()
    return figure
