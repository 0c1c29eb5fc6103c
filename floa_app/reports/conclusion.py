"""What a run's report says first: a few plain sentences under each question."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from floa_app.reports.quality import Quality
from floa_app.reports.results import Reported
from floa_app.runs.devices import has_findings
from floa_app.runs.folder import Line
from floa_app.runs.summary import model_round
from floa_app.settings.model import Settings

MAIN = ("auroc", "r2", "c-index", "iou", "accuracy")
"""The figures by which a site's gain is told, in that order."""

_TITLES = {
    "auroc": "AUROC",
    "r2": "R²",
    "c-index": "C-index",
    "average-precision": "average precision",
}
_MOST_NAMED, _SAME = 3, 0.005


class Point(NamedTuple):
    """One of a report's conclusions."""

    title: str
    text: str
    is_alarm: bool = False


def conclusion(result: Reported, quality: Quality) -> list[Point]:
    """Whatever calls for action comes first."""
    points = [*_state(result), *model_points(result, quality), *_gains(result)]
    points += [
        *_trouble(result),
        privacy_point(result.settings, result.summary, result.is_deployed),
    ]
    return sorted(points, key=lambda own: not own.is_alarm)


def model_points(result: Reported, quality: Quality) -> Iterator[Point]:
    """How good the model is, and on whose examples that was measured."""
    if text := " ".join(quality.sentences()):
        if "loss" not in quality.final:
            text += " That is on the auditor's own few examples, so it may not hold at the sites."
        elif result.is_deployed and not quality.errors:
            text += " Each figure is the median of what the sites report on their own test rows."
        yield Point("The model", text)


def privacy_point(settings: Settings, summary: Line, is_deployed: bool) -> Point:
    """What was hidden from whom."""
    spec = settings.defence
    text = "The server saw each site's updates, from which examples can be rebuilt."
    if spec.private:
        text = "Updates were masked: only the server and the auditor together could read one."
    if spec.privacy_epsilon:
        spent = summary.get("epsilon") or spec.privacy_epsilon
        text += f" Noise limits what they and the model tell of any one example (ε = {spent:.2g})."
    else:
        text += " The model itself has no differential privacy."
    return Point("Privacy", text if is_deployed else f"This is a simulation on one machine. {text}")


def gain_of(site: Line) -> tuple[str, float, float] | None:
    """The name of a site's main figure, and its value with the federation and alone."""
    alone = site.get("alone", {})
    name = next((n for n in MAIN if site.get(n) is not None and alone.get(n) is not None), "")
    return (_TITLES.get(name, name), site[name], alone[name]) if name else None


def _state(result: Reported) -> Iterator[Point]:
    rounds = f"{result.summary['rounds']} of {result.settings.run.num_server_rounds} rounds"
    if result.status == "failed":
        yield Point("The run failed", f"After {rounds}: {result.summary['error']}.", True)
    elif result.status != "finished":
        yield Point(
            "The run has not finished", f"It is stopped or still going, after {rounds}.", True
        )


def _gains(result: Reported) -> Iterator[Point]:
    compared, sites = result.stored("comparison.json"), result.summary.get("sites", [])
    if compared.get("rounds") == model_round(result.summary) and any(
        "gain" in s for s in compared["sites"]
    ):
        spans = {s["name"]: s["gain"]["interval"] for s in compared["sites"] if "gain" in s}
        changes = {name: max(0, low) + min(0, high) for name, (low, high) in spans.items()}
        measure, caveat = _TITLES.get(compared["measure"], compared["measure"]), "beyond chance"
    elif gains := {site["name"]: own for site in sites if (own := gain_of(site))}:
        changes = {
            n: (own - alone) * (abs(own - alone) > _SAME) for n, (_, own, alone) in gains.items()
        }
        measure, caveat = next(iter(gains.values()))[0], "on their test rows, which may be few"
    else:
        return
    better, worse = ([n for n, own in changes.items() if own * sign > 0] for sign in (1, -1))
    count = f"{len(better)} of {len(changes)} sites"
    text = f"{count} have a higher {measure} than they reach alone, {caveat}."
    yield Point(
        "Joining",
        text + (f" It is lower at {_named(worse)}." if worse else " None has a lower one."),
    )


def _trouble(result: Reported) -> Iterator[Point]:
    held = [own for own in result.stored("survey.json").get("faults", []) if not own["is_excused"]]
    if held:
        names, first = list(dict.fromkeys(own["site"] for own in held)), held[0]
        why = f"At {first['site']}, “{first['column']}” {first['problem']}."
        yield Point(
            "Held back",
            f"{_named(names)} may not train until the data is mended or confirmed. {why}",
            True,
        )
    devices, kind = (
        result.devices,
        "sites" if result.is_deployed or "sites" in result.summary else "devices",
    )
    if suspects := [own for own in devices if own["finding"] == "suspect"]:
        names, first = [own["name"] or f"device {own['device']}" for own in suspects], suspects[0]
        count = f"{len(suspects)} of {len(devices)} {kind}"
        yield Point(
            "Suspects",
            f"The audit suspects {count}: {_named(names)}. At {names[0]}, {first['why']}.",
            True,
        )
    elif devices and has_findings(devices):
        unclear = sum(own["finding"] == "unclear" for own in devices)
        doubt = f", but has too little evidence about {unclear}" if unclear else ""
        yield Point("Suspects", f"The audit suspects none of the {len(devices)} {kind}{doubt}.")
    elif devices:
        yield Point(
            "Suspects",
            f"The rule {result.settings.defence.strategy} gathers no evidence, so it names none.",
        )


def _named(names: Sequence[str]) -> str:
    *first, last = (
        [*names[:_MOST_NAMED], f"{len(names) - _MOST_NAMED} more"]
        if len(names) > _MOST_NAMED
        else names
    )
    return f"{', '.join(first)} and {last}" if first else last
