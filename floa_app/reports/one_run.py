"""The report of one run: how good is the model, where does it err, and how does each site fare?"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from floa_app.reports import comparisons, details, errors
from floa_app.reports.contents import Contents, Item, Plot
from floa_app.reports.entries import NOT_APPLICABLE, Entry, Number, Table
from floa_app.reports.measures import Measure, measure_of
from floa_app.reports.results import Reported
from floa_app.reports.tables import reasons_table
from floa_app.runs.folder import Line
from floa_app.runs.summary import ROOT, evaluation_in, model_round
from floa_app.studies.comparison import WAYS
from strategies.findings import FINDINGS

_MAIN = ("accuracy", "auroc", "f1", "average-precision", "r2", "c-index", "iou", "perplexity")
_DRAWN = ("accuracy", "r2", "c-index", "perplexity", "backdoor-success")
_OF_THE_DEFENCE = ("attacker-weight", "detection-rate", "false-alarm-rate", "skipped-rounds")
_MOST_REASONS = 3


@dataclass
class RunContents:
    of_a_sweep: Contents
    """The same run as a sweep of one cell."""

    @property
    def result(self) -> Reported:
        return self.of_a_sweep.results.all[0]

    def sections(self) -> dict[str, list[Item]]:
        return {
            "How good is the model?": list(self._quality()),
            "Where does it err?": list(errors.items(self.result.stored("errors.json"))),
            "How does each site fare?": list(self._sites()),
            "Who was refused, and why?": list(self._devices()),
        }

    def model_table(self) -> Table:
        summary = self.result.summary
        last = [evaluation_in(line) for line in self.result.rounds[-1:] if self.result.has_result]
        final = summary.get("final") or next(iter(last), {})
        keys = [key for key, value in final.items() if not isinstance(value, list)]
        measures = map(
            measure_of, sorted(keys, key=lambda key: key.removeprefix(ROOT) not in _MAIN)
        )
        return Table(
            "model",
            "The saved model",
            ["measure", "saved model", "mean of the last ten evaluations"],
            [[own.title, _entry(final, own), _entry(summary, own)] for own in measures],
            self._method(),
        )

    def _method(self) -> str:
        found = self.result.stored("errors.json")
        if "auditor-keys" in self.result.stored("run.json") and not found:
            return "The server has no test data, so the auditors measured these on their root data."
        if len(classes := found.get("classes", [])) == 2:
            positive = self.result.summary.get("positive-class", classes[1])
            return f"AUROC and F1 are those of the class {positive}."
        return "AUROC and F1 are means over the classes." if classes else ""

    def _quality(self) -> Iterator[Item]:
        table = self.model_table()
        yield table if table.rows else "The run saved no model."
        (panel,) = self.of_a_sweep.panels
        for measure in self.of_a_sweep.measures:
            if measure.key.removeprefix(ROOT) in _DRAWN:
                draw = partial(comparisons.curves, panel, measure)
                yield Plot(f"{measure.key}-by-round", "", draw)

    def _sites(self) -> Iterator[Item]:
        if not (sites := self.result.summary.get("sites")):
            yield "Figures for each site need a simulation with sites or site-column."
            return
        measures = [measure_of(key) for key in _MAIN if any(key in site for site in sites)]
        counts = ("train-examples", "test-examples")
        yield Table(
            "sites",
            "The saved model, on each site's own test examples",
            ["site", "device", "trained on", "tested on", *(own.title for own in measures)],
            [
                [
                    site["name"],
                    NOT_APPLICABLE if site["device"] is None else str(site["device"]),
                    *(Number(site[key], 0) for key in counts),
                    *(_entry(site, own) for own in measures),
                ]
                for site in sites
            ],
            "Figures from a few dozen examples are rough. AUROC needs two classes.",
        )
        compared = self.result.stored("comparison.json")
        if compared.get("rounds") != model_round(self.result.summary):
            yield "To see whether federating was worth it, run floa compare on this folder."
            return
        ways = [way for way in WAYS if any(way in site for site in compared["sites"])]
        if gains := [site for site in compared["sites"] if "gain" in site]:
            yield _gains_table(gains, measure_of(compared["measure"]))
        for measure in measures:
            yield Table(
                f"comparison-{measure.key}",
                f"Was federating worth it? {measure.title}",
                ["site", *ways],
                [
                    [site["name"], *(_entry(site.get(way, {}), measure) for way in ways)]
                    for site in compared["sites"]
                ],
                "A site with no test examples of its own is judged on the whole test set.",
            )

    def _devices(self) -> Iterator[Item]:
        result = self.result
        if result.devices:
            yield self._devices_table()
        known = [m for m in map(measure_of, _OF_THE_DEFENCE) if m.of(result) is not None]
        rows: list[list[Entry]] = [[own.title, _entry(result.summary, own)] for own in known]
        yield Table("defence", "Over all rounds", ["measure", "value"], rows)
        yield Plot("trust-1", "", partial(details.trust, result))
        yield reasons_table(result, "reasons-1")

    def _devices_table(self) -> Table:
        reasons: dict[int, Counter[str]] = {}
        for line in self.result.lines("audit.jsonl"):
            if not line["score"]:
                reasons.setdefault(line["device"], Counter())[line["reason"] or "no score"] += 1
        devices = sorted(self.result.devices, key=lambda row: -FINDINGS.index(row["finding"]))
        attacked = any(row.get("attacker") for row in devices)
        return Table(
            "devices",
            "Devices, suspects first",
            ["device", "name", "finding", "why", "rounds", "refused", "weight (%)"]
            + ["refused because"]
            + ["attacker"] * attacked,
            [
                [
                    *(str(row[key]) for key in ("device", "name", "finding", "why")),
                    *(Number(row[key], 0) for key in ("rounds", "refused")),
                    Number(100 * row["weight"], 1),
                    _commonest(reasons.get(row["device"], Counter())),
                    *["yes" if row.get("attacker") else "no"] * attacked,
                ]
                for row in devices
            ],
            "A low weight or a refusal is no accusation; only the finding is.",
        )


def _gains_table(sites: list[Line], measure: Measure) -> Table:
    return Table(
        "gains",
        f"What each site gains by joining: {measure.title}",
        ["site", "over", "gain", "from", "to"],
        [
            [
                site["name"],
                site["gain"]["over"],
                *(
                    Number(own, measure.digits)
                    for own in (site["gain"]["value"], *site["gain"]["interval"])
                ),
            ]
            for site in sites
        ],
        "Over the best of its models alone. If the 95% interval holds 0, the gain may be noise.",
    )


def _commonest(reasons: Counter[str]) -> str:
    return "; ".join(f"{text} ({count})" for text, count in reasons.most_common(_MOST_REASONS))


def _entry(values: Line, measure: Measure) -> Entry:
    value = values.get(measure.key)
    return NOT_APPLICABLE if value is None else Number(measure.factor * value, measure.digits)
