"""How tables were read up to format version 1, for what was stored without its preprocessing.

That is a run that never finished, and a detector. The rules of those releases live here alone.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from floa_app.data.choosing import detector_layers
from floa_app.data.examples import Data
from floa_app.data.loading import is_table, load_data
from floa_app.data.schema import Schema
from floa_app.data.site_files import SiteFiles, kind_of
from floa_app.data.tables.columns import Column
from floa_app.data.tables.encoding import TableEncoding
from floa_app.data.tables.fitting import Fitter
from floa_app.data.tables.loading import table_data
from floa_app.data.tables.sources import Sources
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError


class _SecondFitter(Fitter):
    """Takes dates and units that it cannot read for categories, and a label of 1.10 for 1.1."""

    def _may_be_categories(self, name: str, rows: np.ndarray) -> bool:
        return True

    def _require_no_codes(self, name: str) -> None:
        return None


class _FirstFitter(_SecondFitter):
    """Knows no units and no dates, and takes 1.10 for 1.1 everywhere."""

    def _feature(self, name: str, rows: np.ndarray) -> Column:
        if self.stack.census(name).is_numeric:
            return self._numbers(Column(name=name), rows)
        return self.categorical(name, rows)

    def _unit(self, name: str) -> str | None:
        return None

    def _equal_codes(self, name: str) -> list[str]:
        return []


def released_schema(settings: Settings, table_version: int, saved: Schema | None = None) -> Schema:
    """The description by which `load_data` gives the inputs and the split that such a run had.

    `table_version` is 1 or 2, from the run's settings. `saved` is the description in its model, if
    it finished: that is not fitted again, so a table that has changed since is noticed.
    """
    is_first = table_version == 1
    if saved:
        how = saved["preprocessing"]
        keeps_totals = is_first and how.get("kind") == "table"
        return {**saved, "preprocessing": {**how, "keeps_totals": True}} if keeps_totals else saved
    settings = settings.changed(initial_model="")
    files = SiteFiles.find(settings.data.sites) if settings.data.sites else None
    if not _is_own_table(settings, files):
        return load_data(settings).description()
    sources = Sources.read(settings, files)
    reading = TableEncoding(
        features=[],
        targets=[],
        not_missing=sources.not_missing or None,
        keeps_totals=is_first or None,
    )
    stack = sources.stack(reading)
    fitter = (_FirstFitter if is_first else _SecondFitter)(stack, sources.labels, settings)
    encoding = fitter.fit(sources.divide(stack, fitter.classes).kept, fitter.candidates)
    how = encoding.model_copy(update={"keeps_totals": reading.keeps_totals})
    stored = {"preprocessing": how.model_dump(exclude_none=True)}
    return table_data(sources, stored).description()


def fitting_detector(data: Data, settings: Settings) -> Data:
    """`data`, or the same table as a release read it, if only that fits the stored detector.

    A detector knows the shapes of its model and nothing else. No reading is taken that would bring
    back a column or a rare category's name that today's leaves out.
    """
    width = next((shape[-1] for shape in detector_layers(settings.defence).values()), None)
    if width in (None, data.sample(1)[0].shape[-1]) or settings.training.initial_model:
        return data
    for version in (2, 1):
        with suppress(InputError):
            schema = released_schema(settings, version)
            if schema["input-shape"] == [width] and not _withholds(data, schema):
                return replace(load_data(settings, schema), warnings=data.warnings)
    return data


def _withholds(data: Data, schema: Schema) -> bool:
    whole = {own["name"] for own in data.preprocessing["features"] if not own.get("pooled")}
    return any(own["name"] not in whole for own in schema["preprocessing"]["features"])


def _is_own_table(settings: Settings, files: SiteFiles | None) -> bool:
    if files:
        return files.kind == "a table"
    spec = settings.data
    return is_table(spec) and not spec.benchmark and kind_of(spec.source) == "a table"
