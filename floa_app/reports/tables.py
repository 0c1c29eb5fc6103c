"""The matrices of a report, and its lists of runs and of tuning."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from floa_app.reports.entries import (
    NOT_APPLICABLE,
    Entry,
    Gap,
    Number,
    Table,
    entry_of,
    failures_in,
    gap_in,
    number_of,
)
from floa_app.reports.measures import Measure
from floa_app.reports.panels import Facet, Group, worst_case
from floa_app.reports.results import Reported, Results

DROP = "Acc(50% − 0%)"
_INCOMPLETE = Gap("incomplete")
_MOST_REASONS = 12
_BESIDE_THE_WORST = ("accuracy", "r2", "backdoor-success", "false-alarm-rate")
_FAILED = "A stalled run skipped every round, and a diverged one has no finite loss. Both count."


@dataclass
class Matrices:
    results: Results
    main: Measure

    def matrix(self, panel: Facet, measure: Measure, name: str) -> Table:
        groups = list(panel.groups.values())
        with_paper = measure is self.main and any(g[0].paper is not None for g in groups)
        with_worst = measure.higher_is_better is not None and _attacks_vary(panel)
        with_drop = measure.key == "accuracy" and self.has_drops(panel)
        rows = []
        for row, label in panel.rows.items():
            entries = [entry_of(group, measure, with_paper) for group in panel.row(row)]
            worst = [_extreme(entries, lowest=bool(measure.higher_is_better))] * with_worst
            drops = [self._drop(group) for group in panel.row(row) if with_drop]
            rows.append([label, *entries, *worst, *[_extreme(drops, lowest=False)] * with_drop])
        header = _header(panel) + ["Worst"] * with_worst + [DROP] * with_drop
        notes = {
            f"Columns: {', '.join(panel.column_axes)}.": bool(panel.column_axes),
            f"Each is of the case with the worst {self.main.key}, over "
            f"{' and '.join(self.results.folded)}.": bool(self.results.folded),
            "Mean ± standard deviation over the seeds.": max(map(len, groups)) > 1,
            "The paper's figure is in brackets.": with_paper,
            _FAILED: any(map(failures_in, groups)),
            f"{DROP} is the most that half of the devices attacking costs, in points.": with_drop,
        }
        note = " ".join(text for text, applies in notes.items() if applies)
        return Table(name, _titled(measure.title, panel), header, rows, note)

    def has_drops(self, panel: Facet) -> bool:
        return any(self._drop(group) != NOT_APPLICABLE for group in panel.groups.values())

    def drops(self, panel: Facet, name: str) -> Table:
        """Acc(50% − 0%) for each attack on its own."""
        rows = [[label, *map(self._drop, panel.row(row))] for row, label in panel.rows.items()]
        kept = [k for k, own in enumerate(zip(*rows, strict=True)) if set(own) != {NOT_APPLICABLE}]
        header = [_header(panel)[k] for k in kept]
        body = [[row[k] for k in kept] for row in rows]
        note = "Accuracy without attackers, less that with half of the devices attacking."
        return Table(name, _titled(DROP, panel), header, body, note)

    @cached_property
    def _unattacked(self) -> dict[str, Reported]:
        calm = [own for own in self.results.all if not own.attacked]
        calm.sort(
            key=lambda own: -own.settings.threat.attack_fraction
        )  # one that expects none wins
        return {_without_attack(own): own for own in calm}

    def _drop(self, group: Group) -> Entry:
        struck = [
            own for own in group if own.attacked and own.settings.threat.attack_fraction == 0.5
        ]
        calm = [twin for own in struck if (twin := self._unattacked.get(_without_attack(own)))]
        if not calm or len(calm) < len(group):
            return NOT_APPLICABLE
        if gap_in(calm + struck):
            return _INCOMPLETE
        pairs = [
            (a.summary.get("accuracy"), b.summary.get("accuracy"))
            for a, b in zip(calm, struck, strict=True)
        ]
        drops = [a - b for a, b in pairs if a is not None and b is not None]
        before, after = calm[0].paper, struck[0].paper
        known = self.main.key == "accuracy" and before is not None and after is not None
        paper = round((before or 0) - (after or 0), 6) if known else None
        return number_of(drops, 1, paper) if len(drops) == len(pairs) else NOT_APPLICABLE


def _attacks_vary(panel: Facet) -> bool:
    """Along a row. Between other things, such as learning rates, no case is the worst."""
    rows = ([group[0].settings.threat for group in panel.row(row) if group] for row in panel.rows)
    return any(len({(own.attack, own.attack_fraction) for own in row}) > 1 for row in rows)


def _without_attack(result: Reported) -> str:
    settings = result.settings.as_config()
    return json.dumps({k: v for k, v in settings.items() if not k.startswith("attack")})


def _extreme(entries: Sequence[Entry], lowest: bool) -> Entry:
    if any(isinstance(entry, Gap) for entry in entries):
        return _INCOMPLETE
    numbers = [entry for entry in entries if isinstance(entry, Number)]
    return (min if lowest else max)(numbers, key=lambda n: n.mean) if numbers else NOT_APPLICABLE


def _header(panel: Facet) -> list[str]:
    return [", ".join(panel.row_axes), *(label or "value" for label in panel.columns.values())]


def _titled(title: str, panel: Facet) -> str:
    return f"{title}: {panel.title}" if panel.title else title


def worst_cases_table(panel: Facet, measures: Sequence[Measure], name: str) -> Table:
    """Which case is the worst, and the other measures each at its own worst."""
    main, *others = measures
    shown = [main, *(measure for measure in others if measure.key in _BESIDE_THE_WORST)]
    rows = [
        [
            panel.rows[row],
            panel.columns[column],
            Number(len(cases), 0),
            worst_case(cases, main),
            *(entry_of(cases[worst_case(cases, measure)], measure) for measure in shown),
        ]
        for row in panel.rows
        for column in panel.columns
        if (cases := panel.cases.get((row, column)))
    ]
    header = [", ".join(axes) for axes in (panel.row_axes, panel.column_axes)]
    header += ["cases", "worst", *(measure.title for measure in shown)]
    note = "Each measure is at its own worst over the cases."
    return Table(name, _titled("Worst cases", panel), header, rows, note)


def runs_table(results: Results, measures: Sequence[Measure]) -> Table:
    rows = [
        [
            *own.labels.values(),
            own.status if own.status == "finished" else Gap(own.status),
            *(
                Number(value, m.digits)
                if own.has_result and (value := m.of(own)) is not None
                else ""
                for m in measures
            ),
            own.folder.path.name if own.folder else "",
            own.summary.get("error", ""),
        ]
        for own in results.all
    ]
    header = [*results.axes, "status", *(m.title for m in measures), "folder", "error"]
    return Table("runs", "Every run", header, rows)


def tuning_table(results: Results) -> Table:
    rows = [
        [
            line["for"],
            line["candidate"],
            Gap("no score") if line["score"] is None else Number(line["score"], 2),
            "chosen" if line["chosen"] else "",
        ]
        for line in results.tuning
    ]
    note = "The score is the mean accuracy, or R², on validation data."
    return Table("tuning", "Tuning", ["for", "candidate", "score", ""], rows, note)


def reasons_table(result: Reported, name: str) -> Table:
    """How often each reason was given, to honest devices and to attackers."""
    lines = result.lines("audit.jsonl")
    reasons = [own["reason"] or ("trusted" if own["weight"] else "no weight") for own in lines]
    common = [reason for reason, _ in Counter(reasons).most_common(_MOST_REASONS)]
    counts = Counter(
        (reason if reason in common else "other reasons", own.get("attacker"))
        for reason, own in zip(reasons, lines, strict=True)
    )
    known = any("attacker" in own for own in lines)
    kinds = {"honest": False, "attackers": True} if known else {"updates": None}
    rows = [
        [reason, *(Number(counts[reason, kind], 0) for kind in kinds.values())]
        for reason in common + ["other reasons"] * (len(set(reasons)) > len(common))
    ]
    return Table(name, "Updates by reason", ["reason", *kinds], rows)
