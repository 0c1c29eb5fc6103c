"""From tables to a data set."""

from dataclasses import replace

import torch

from floa_app.data.examples import Data, concatenated
from floa_app.data.schema import Schema
from floa_app.data.sites import Division
from floa_app.data.tables import site_tables, stored_encoding
from floa_app.data.tables.encoding import TableEncoding
from floa_app.data.tables.fitting import Fitter
from floa_app.data.tables.sources import Sources
from floa_app.data.tables.stack import Stack


def table_data(sources: Sources, stored: Schema | None = None) -> Data:
    """Read by `stored`, or by the initial model's preprocessing, or by one that is fitted now."""
    if given := stored_encoding.given(sources, stored):
        stack = sources.stack(given)
        classes = stored_encoding.classes_in(stack, given, sources.settings)
        division = sources.divide(stack, classes)
        stored_encoding.check_inputs(stack, given, division, sources.settings)
        return _encoded(sources, stack, given, division)
    # The rows for testing are set aside before anything is fitted.
    stack = sources.stack()
    fitter = Fitter(stack, sources.labels, sources.settings)
    division = sources.divide(stack, fitter.classes)
    return _encoded(sources, stack, fitter.fit(division.kept, fitter.candidates), division)


def _encoded(sources: Sources, stack: Stack, encoding: TableEncoding, division: Division) -> Data:
    settings = sources.settings
    every, sites = concatenated([encoding.examples(cells) for cells in stack.parts]), division.sites
    if sources.test is None:
        train, held = (every.at(torch.from_numpy(rows)) for rows in (division.kept, division.held))
    else:
        cells = sources.cells(sources.test, stack.warnings, encoding)
        train, held = every, encoding.examples(cells)
        if sites:
            sites = site_tables.with_tested(sites, cells, stack.columns_in(settings.site_column))
    how = encoding.model_dump(exclude_none=True)
    data = Data(train, held, encoding.classes, how, sites, warnings=tuple(stack.warnings))
    return replace(data, objective="next-word") if settings.objective == "next-word" else data
