"""The report for one site, with nothing about the others."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from floa_app.data.names import positions_of
from floa_app.reports import errors
from floa_app.reports.conclusion import Point, gain_of, privacy_point
from floa_app.reports.contents import Item
from floa_app.reports.entries import Table
from floa_app.reports.measures import measure_of
from floa_app.reports.model_items import MAIN, column_items, entry, model_table
from floa_app.reports.quality import Quality
from floa_app.reports.results import Reported
from floa_app.runs.folder import Line
from floa_app.settings.lists import joined
from floa_app.support.errors import InputError

_MODELS = {
    "shared": "the shared one",
    "adapted": "adapted here",
    "alone": "trained alone",
    "previous": "the one before",
}


@dataclass
class SiteContents:
    """`result` is the site's own model, or a whole run of which the site `name` is a part."""

    result: Reported
    name: str = ""

    @cached_property
    def site(self) -> Line:
        """Its entry in the summary."""
        if not (sites := self.result.summary.get("sites")):
            raise InputError("this run has no figures of sites")
        names = [own["name"] for own in sites]
        return dict(sites[positions_of(joined([self.name]), names, "site")[0] if self.name else 0])

    @cached_property
    def quality(self) -> Quality:
        """A run's own errors are those of all its sites, and so are left out."""
        figures = {
            key: self.site[key] for key in (*MAIN, "calibration-error", "loss") if key in self.site
        }
        is_own = "site" in self.result.stored("run.json")
        found = self.result.stored("errors.json") if is_own else {}
        return Quality(figures, found, self.result.summary.get("positive-class", ""))

    def conclusion(self) -> list[Point]:
        """The report's first sentences."""
        said = " ".join(self.quality.sentences()) or "This site has no test rows to measure it on."
        points = [Point("The model here", said)]
        if gain := gain_of(self.site):
            name, together, alone = gain
            verdict = "gains by joining" if together > alone else "does as well alone"
            count = f"{self.site['test-examples']:,} test rows"
            figures = f"{name} {together:.3f}, and {alone:.3f} from its own rows alone"
            text = f"On its {count} this site {verdict}: {figures}."
            points.append(Point("Joining", text))
        for own in (own for own in self.result.devices if own["name"] == self.site["name"]):
            text = f"Its finding for this site is “{own['finding']}”: {own['why']}."
            points.append(Point("The audit", text, own["finding"] == "suspect"))
        is_real = self.result.is_deployed
        return [*points, privacy_point(self.result.settings, self.result.summary, is_real)]

    def sections(self) -> dict[str, list[Item]]:
        """Those without an item are not shown."""
        return {
            "How good is the model here?": list(self._quality()),
            "Where does it err?": list(errors.items(self.quality.errors)),
            "Which columns matter?": list(column_items(self.quality.errors)),
        }

    def model_table(self) -> Table:
        """The figures of the model that the site uses."""
        return model_table(self.quality)

    def _quality(self) -> Iterator[Item]:
        if not self.quality.final:
            return
        yield self.model_table()
        if models := {title: self.site[key] for key, title in _MODELS.items() if key in self.site}:
            measures = [measure_of(key) for key in MAIN if key in self.site]
            used = {f"in use: {_MODELS[self.site.get('model', 'shared')]}": self.site} | models
            rows = [[title, *(entry(own, m) for m in measures)] for title, own in used.items()]
            yield Table(
                "models",
                "The models on this site's test rows",
                ["model", *(m.title for m in measures)],
                rows,
            )
        yield from self.quality.ranking.plots() if self.quality.ranking else ()
