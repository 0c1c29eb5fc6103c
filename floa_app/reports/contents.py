"""The sections of a report, and what goes in each."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

from floa_app.reports import comparisons, details, heat_maps
from floa_app.reports.drawing import Drawing
from floa_app.reports.entries import NOT_APPLICABLE, Table, entry_of
from floa_app.reports.measures import Measure, measures_of
from floa_app.reports.panels import Facet, panels_of
from floa_app.reports.results import Reported, Results
from floa_app.reports.tables import (
    Matrices,
    reasons_table,
    runs_table,
    tuning_table,
    worst_cases_table,
)
from floa_app.sweeps.grid import describe_labels

MOST_DRAWN = 12
_OF_TRUST = ("attacker-weight", "detection-rate", "false-alarm-rate")
_BY_ROUND = ("accuracy", "r2", "loss", "backdoor-success", "divergence")
_BAND = "The mean over seeds, in a band from the lowest to the highest."
_BARS = "The mean over seeds, with a bar of one standard deviation each way."
_BOXES = "Each seed, with the quartiles as a box."
_CROSSES = " Crosses are the paper's figures."


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    draw: Callable[[], Drawing | None]


Item = Table | Plot | str


@dataclass
class Contents:
    results: Results

    @cached_property
    def measures(self) -> list[Measure]:
        return measures_of(self.results)

    @cached_property
    def panels(self) -> list[Facet]:
        return panels_of(self.results, self.measures[0])

    @cached_property
    def matrices(self) -> Matrices:
        return Matrices(self.results, self.measures[0])

    def tables(self, measure: Measure) -> list[Table]:
        return [
            self.matrices.matrix(panel, measure, self._name(measure.key, panel))
            for panel in self.panels
            if any(entry_of(group, measure) != NOT_APPLICABLE for group in panel.groups.values())
        ]

    def sections(self) -> dict[str, list[Item]]:
        main, *others = self.measures
        trusting = [measure for measure in others if measure.key in _OF_TRUST]
        study = {"run": "Trust", "bound": "The bound", "importance": "Importance and similarity"}
        return {
            "Results": list(self._main(main)),
            "By round": [
                plot
                for measure in self.measures
                if measure.key in _BY_ROUND and self.results.study == "run"
                for plot in self._plots(comparisons.curves, measure, "by-round", _BAND)
            ],
            study[self.results.study]: [
                *(table for measure in trusting for table in self.tables(measure)),
                *self._details(),
            ],
            "By class": [
                Plot(self._name("by-class", p), p.title, partial(heat_maps.by_class, p))
                for p in self.panels[:MOST_DRAWN]
            ],
            "Other measures": [t for m in others if m not in trusting for t in self.tables(m)],
            "Tuning": [tuning_table(self.results)] if self.results.tuning else [],
            "Runs": [runs_table(self.results, self.measures)],
        }

    def _main(self, measure: Measure) -> Iterator[Item]:
        yield from self.tables(measure)
        for panel in self.panels:
            if self.results.folded:
                yield worst_cases_table(panel, self.measures, self._name("worst-cases", panel))
            if self.matrices.has_drops(panel):
                yield from self._drops(panel)
        if len(self.panels) > MOST_DRAWN:
            yield f"Figures cover the first {MOST_DRAWN} of {len(self.panels)} tables."
        yield from self._plots(heat_maps.matrix, measure, "matrix", "")
        note = _BARS + _CROSSES * self._has_figures
        yield from self._plots(comparisons.trend, measure, "trend", note)
        yield from self._plots(comparisons.boxes, measure, "seeds", _BOXES)

    @property
    def _has_figures(self) -> bool:
        return any(own.paper is not None for own in self.results.all)

    def _drops(self, panel: Facet) -> list[Table]:
        """With one attack, the main table has said it all."""
        table = self.matrices.drops(panel, self._name("drop", panel))
        return [table] if len(table.header) > 2 or self.measures[0].key != "accuracy" else []

    def _plots(
        self,
        draw: Callable[[Facet, Measure], Drawing | None],
        measure: Measure,
        kind: str,
        note: str,
    ) -> list[Plot]:
        return [
            Plot(
                self._name(f"{measure.key}-{kind}", panel),
                " ".join(filter(None, [f"{panel.title}." if panel.title else "", note])),
                partial(draw, panel, measure),
            )
            for panel in self.panels[:MOST_DRAWN]
        ]

    def _details(self) -> Iterator[Item]:
        study, candidates = self.results.study, self._detailed()
        if len(candidates) > MOST_DRAWN:
            yield (
                f"These are {MOST_DRAWN} of {len(candidates)} cells. For any other, take its "
                "folder from the list of runs: floa report SWEEP/cells/FOLDER"
            )
        kind = "trust" if study == "run" else study
        for number, result in enumerate(candidates[:MOST_DRAWN], start=1):
            title = describe_labels(result.labels)
            yield Plot(f"{kind}-{number}", title, partial(details.BY_STUDY[study], result))
            if study == "run":
                yield reasons_table(result, f"reasons-{number}")

    def _detailed(self) -> list[Reported]:
        """Each setting's first seed. Attacked ones come first, with each row taking its turn."""
        firsts = [
            own
            for panel in self.panels
            for column in reversed(panel.columns)
            for group in panel.column(column)
            for own in [r for r in group if r.status == "finished" or r.summary.get("rounds")][:1]
        ]
        return sorted(firsts, key=lambda own: not own.attacked)

    def _name(self, stem: str, panel: Facet) -> str:
        """A file name that holds nothing but letters, digits and dashes."""
        number = next(k for k, own in enumerate(self.panels, start=1) if own is panel)
        plain = re.sub(r"[^a-z0-9]+", "-", stem.lower()).strip("-")[:60] or "measure"
        return f"{plain}-{number}" if len(self.panels) > 1 else plain
