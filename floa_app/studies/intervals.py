"""How sure a comparison is: 95% intervals from resampling the test examples."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from floa_app.runs.folder import Line
from floa_app.training.evaluation import Evaluator

_RESAMPLES = 200
_RARE = 0.05
_LOWER_IS_BETTER = ("loss", "perplexity")


def main_measure(test: Evaluator, figures: Line) -> str:
    """The one figure that says most about a model of this data."""
    if test.num_classes == 2:
        is_rare = (test.examples.targets == test.positive).double().mean() < _RARE
        return "average-precision" if is_rare else "auroc"
    return next(
        key for key in ("accuracy", "r2", "c-index", "perplexity", "loss") if key in figures
    )


def with_intervals(
    test: Evaluator, measure: str, outputs: Mapping[str, Tensor], targets: Tensor
) -> Line:
    """Each way's figures, its `intervals` of `measure`, and the `gain` over the best way alone.

    Every way gets the same resamples, so the gain's interval is of the paired difference.
    """
    found: Line = {way: test.figures(own, targets) for way, own in outputs.items()}
    values = {way: own[measure] for way, own in found.items() if _is_number(own[measure])}
    draws = np.random.default_rng(0)
    resampled: dict[str, list[float | None]] = {way: [] for way in values}
    for _ in range(_RESAMPLES):
        rows = torch.from_numpy(draws.integers(len(targets), size=len(targets))).to(targets.device)
        for way, own in resampled.items():
            own.append(test.figures(outputs[way][rows], targets[rows])[measure])
    spread = {way: np.array(own, float) for way, own in resampled.items()}
    found["intervals"] = {way: _interval(own) for way, own in spread.items()}
    ours, sign = (
        "adapted" if "adapted" in outputs else "federated",
        1 - 2 * (measure in _LOWER_IS_BETTER),
    )
    if ours in values and (alone := [way for way in values if way.endswith("alone")]):
        best = max(alone, key=lambda way: sign * values[way])
        with np.errstate(invalid="ignore"):  # a resample without variance has an infinite R²
            interval = _interval(sign * (spread[ours] - spread[best]))
        gain = {"over": best, "value": sign * (values[ours] - values[best]), "interval": interval}
        found |= {"gain": gain} if interval else {}
    return found


def _is_number(value: float | None) -> bool:
    return value is not None and bool(np.isfinite(value))


def _interval(values: np.ndarray) -> list[float] | None:
    finite = values[np.isfinite(values)]
    return np.quantile(finite, [0.025, 0.975]).tolist() if len(finite) else None
