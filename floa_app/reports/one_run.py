"""The report of one run: how good is the model, where does it err, and how does each site fare?"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

from floa_app.data.survey import comparing
from floa_app.data.survey.comparing import Survey
from floa_app.data.survey.showing import side_by_side
from floa_app.reports import details, errors
from floa_app.reports.conclusion import Point, conclusion, gain_of
from floa_app.reports.contents import Item, Plot
from floa_app.reports.entries import NOT_APPLICABLE, Entry, Number, Table
from floa_app.reports.measures import Measure, measure_of
from floa_app.reports.model_items import MAIN, column_items, entry, model_table
from floa_app.reports.quality import Quality
from floa_app.reports.results import Reported
from floa_app.reports.tables import reasons_table
from floa_app.runs.folder import Line
from floa_app.runs.summary import ROOT, evaluation_in, model_round
from floa_app.studies.comparison import WAYS
from strategies.findings import FINDINGS

_DRAWN = ("accuracy", "r2", "c-index", "perplexity", "loss")
_RARE, _MOST_SURVEYED = 0.2, 6
_OF_THE_DEFENCE = ("attacker-weight", "detection-rate", "false-alarm-rate", "skipped-rounds")
_MOST_REASONS = 3


@dataclass
class RunContents:
    """For the operator, or whoever ran the simulation."""

    result: Reported

    @cached_property
    def quality(self) -> Quality:
        """Of the saved model; before there is one, of the last that was evaluated."""
        summary = self.result.summary
        is_telling = self.result.has_result or self.result.status != "failed"
        last = next(filter(None, map(evaluation_in, reversed(self.result.rounds))), {})
        found = self.result.stored("errors.json") if summary.get("final") else {}
        final = summary.get("final") or (last if is_telling else {})
        return Quality(final, found, summary.get("positive-class", ""))

    def conclusion(self) -> list[Point]:
        """The report's first sentences."""
        return conclusion(self.result, self.quality)

    def sections(self) -> dict[str, list[Item]]:
        """Those without an item are not shown."""
        return {
            "How good is the model?": list(self._quality()),
            "Where does it err?": list(errors.items(self.quality.errors)),
            "Which columns matter?": list(column_items(self.quality.errors)),
            "How does each site fare?": list(self._sites()),
            "How do the sites' data compare?": list(self._survey()),
            "Who was refused, and why?": list(self._devices()),
        }

    def model_table(self) -> Table:
        """The saved model's figures."""
        return model_table(self.quality, self.result.summary)

    def _quality(self) -> Iterator[Item]:
        if (table := self.model_table()).rows:
            yield table
        if cost := self.result.summary.get("cleansed"):
            yield _cleansing_table(cost, self.quality.final)
        yield from self.quality.ranking.plots() if self.quality.ranking else ()
        is_rare = self.quality.ranking and self.quality.ranking.share < _RARE
        wanted = ["average-precision"] if is_rare else ["auroc"] if self.quality.ranking else []
        known = {key for line in self.result.rounds for key, own in line.items() if own is not None}
        drawn = [key for own in (*wanted, *_DRAWN) for key in (own, ROOT + own) if key in known]
        for key in [*drawn[:1], *known & {"backdoor-success"}]:
            yield Plot(
                f"progress-{key}", "", partial(details.progress, self.result, measure_of(key))
            )

    def _survey(self) -> Iterator[Item]:
        if not (record := self.result.stored(comparing.FILE)):
            return
        survey = Survey.of_record(record)
        if faults := [
            [own.site, own.column, own.problem, "no" if own.is_excused else "yes"]
            for own in survey.faults
        ]:
            yield Table(
                "faults",
                "What the survey found",
                ["site", "column", "finding", "held back"],
                faults,
            )
        sites = sorted(survey.answers, key=lambda own: own not in survey.held_back)[:_MOST_SURVEYED]
        (_, *names), *rows = side_by_side(survey, sites)
        shown = f"{len(sites)} of {len(survey.answers)} sites"
        note = f"The middle half of the values, or the commonest, at {shown}."
        yield Table("survey", "The sites side by side", ["column", *names], rows, note)

    def _sites(self) -> Iterator[Item]:
        if not (sites := self.result.summary.get("sites")):
            return
        measures = [measure_of(key) for key in MAIN if any(key in site for site in sites)]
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
                    *(entry(site, own) for own in measures),
                ]
                for site in sites
            ],
            "Figures from a few dozen examples are rough. AUROC needs two classes.",
        )
        compared = self.result.stored("comparison.json")
        if compared.get("rounds") != model_round(self.result.summary):
            if gains := [
                [site["name"], own[0], *(Number(v, 3) for v in own[1:])]
                for site in sites
                if (own := gain_of(site))
            ]:
                note = (
                    ""
                    if self.result.is_deployed
                    else "floa compare tries harder alone, and gives intervals."
                )
                yield Table(
                    "alone",
                    "With the federation, and alone",
                    ["site", "measure", "together", "alone"],
                    gains,
                    note,
                )
            return
        ways = [way for way in WAYS if any(way in site for site in compared["sites"])]
        if gaining := [site for site in compared["sites"] if "gain" in site]:
            yield _gains_table(gaining, measure_of(compared["measure"]))
        for measure in measures:
            yield Table(
                f"comparison-{measure.key}",
                f"Was federating worth it? {measure.title}",
                ["site", *ways],
                [
                    [site["name"], *(entry(site.get(way, {}), measure) for way in ways)]
                    for site in compared["sites"]
                ],
                "A site with no test examples of its own is judged on the whole test set.",
            )

    def _devices(self) -> Iterator[Item]:
        result = self.result
        if not result.devices:
            return
        yield self._devices_table()
        known = [m for m in map(measure_of, _OF_THE_DEFENCE) if m.of(result) is not None]
        rows: list[list[Entry]] = [[own.title, entry(result.summary, own)] for own in known]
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


def _cleansing_table(cost: Line, final: Line) -> Table:
    stages = {
        "before": cost["before"],
        "after": final,
        "the root data alone": cost.get("root-alone", {}),
    }
    keys = [key for key in cost["before"] if key.removeprefix(ROOT) in (*MAIN, "backdoor-success")]
    rows = [[own.title, *(entry(s, own) for s in stages.values())] for own in map(measure_of, keys)]
    return Table("cleansing", "What cleanse cost", ["measure", *stages], rows)
