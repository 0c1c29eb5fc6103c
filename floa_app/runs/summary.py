"""`summary.json`, from the lines of `metrics.jsonl`."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from floa_app.settings.model import Settings

Line = dict[str, Any]

RESUMED = "resumed"
ROOT = "root-"
"""Begins the name of a figure that auditors measured on their root data, for want of test data."""

_LAST_EVALUATIONS = 10
_OF_A_MODEL = (
    "final",
    "shared",
    "adapted",
    "alone",
    "previous",
    "sites",
    "best-round",
    "threshold",
    "cleansed",
    "version",
)


def summarise(lines: Sequence[Line], seconds: float, error: str = "") -> Line:
    """Evaluations are averaged over the last ten, and the rest over all rounds."""
    evaluated = [line for line in lines if evaluation_in(line)][-_LAST_EVALUATIONS:]
    measured = [name for line in evaluated[-1:] for name in evaluation_in(line)]

    def column(name: str) -> list[Any]:
        return [line[name] for line in lines if line.get(name) is not None]

    def rate(part: str, whole: str) -> float | None:
        counted = [line for line in lines if part in line]
        total = sum(line[whole] for line in counted)
        return sum(column(part)) / total if total else None

    traffic = [line["bytes-to-auditor"] + line["bytes-from-auditor"] for line in lines]
    return {
        "status": "failed" if error else "finished",
        "error": error,
        "rounds": len(lines),
        "skipped-rounds": sum(map(bool, column("skipped"))),
        "seconds": round(seconds, 3),
        "warnings": [],
        "final": None,
        "accuracy": None,
        **{name: _mean([own[name] for own in evaluated if name in own]) for name in measured},
        "attacker-weight": _mean(column("attacker-weight")),
        "detection-rate": rate("attackers-refused", "attackers"),
        "false-alarm-rate": rate("honest-refused", "honest"),
        "sidelined-rate": rate("honest-sidelined", "honest"),
        "epsilon": max(column("epsilon"), default=None),
        "divergence": _mean(column("divergence")),
        "auditor-bytes-per-round": _mean(traffic),
        "device-bytes-per-round": _mean(column("device-bytes")),
    }


def evaluation_in(line: Line) -> Line:
    """A line starts with its evaluation, and the round's own keys follow."""
    return {name: line[name] for name in list(line)[: list(line).index("round")]}


def loss_in(line: Line) -> float:
    """An evaluation's loss, on the test data or else the root data; 0 if it has none."""
    loss = line.get("loss", line.get(f"{ROOT}loss", 0.0))
    return math.nan if loss is None else float(loss)


def resumed(summary: Line) -> Line:
    """The summary of a run that has ended once and now goes on. It describes the saved model."""
    kept = {key: value for key, value in summary.items() if key != "failure"}
    return kept | of_the_saved_model(summary) | {"status": RESUMED, "error": ""}


def of_the_saved_model(summary: Line) -> Line:
    """What a summary says of the saved model, to be kept until another replaces that."""
    if not summary.get("final"):
        return {}
    kept = {key: summary[key] for key in _OF_A_MODEL if key in summary}
    return kept | {"model-round": model_round(summary)}


def with_model(summary: Line, of_the_model: Line) -> Line:
    """The summary with what is known of the saved model.

    The rounds' evaluations say nothing of a cleansed one, so its own take their means' place.
    """
    final = (of_the_model.get("final") or {}) if "cleansed" in of_the_model else {}
    return summary | {key: own for key, own in final.items() if key in summary} | of_the_model


def with_new_model(summary: Line, of_the_model: Line, round_: int) -> Line:
    """An earlier summary, once another model has replaced the one that it describes."""
    kept = {key: own for key, own in summary.items() if key not in _OF_A_MODEL}
    return with_model(kept, of_the_model) | {"model-round": round_}


def is_complete(summary: Line, settings: Settings, log_hash: str) -> bool:
    """Whether the saved model is the one that these settings and this log lead to."""
    return (
        bool(summary.get("final") and "version" in summary)
        and summary.get("audit-hash") == log_hash
        and model_round(summary) == summary["rounds"] == settings.run.num_server_rounds
        and ("cleansed" in summary) == settings.defence.cleanse
    )


def model_round(summary: Line) -> int:
    """The round after which the saved model was saved."""
    return int(summary.get("model-round") or summary["rounds"])


def is_result(summary: Line) -> bool:
    """Whether the run finished, stalled or diverged, so that a new start would change nothing."""
    return summary.get("status") == "finished" or "failure" in summary


def _mean(values: Sequence[Any]) -> Any:
    if not values or any(value is None for value in values):
        return None
    if isinstance(values[0], list):
        return [_mean(column) for column in zip(*values, strict=True)]
    return fmean(values)
