"""From tables to a data set."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from floa_app.data.choosing import table_model
from floa_app.data.examples import SURVIVAL, Data, concatenated
from floa_app.data.names import listed
from floa_app.data.schema import Schema
from floa_app.data.sites import Division, rows_by_site
from floa_app.data.survey.simulated import survey_of, without_held_back
from floa_app.data.tables import site_tables, stored_encoding
from floa_app.data.tables.curvature import is_curved
from floa_app.data.tables.encoding import TableEncoding
from floa_app.data.tables.fitting import Fitter
from floa_app.data.tables.groups import groups_in, keys_of
from floa_app.data.tables.pruning import Pruning
from floa_app.data.tables.screening import Screened, Screening, outcomes_of
from floa_app.data.tables.shaping import Shaping
from floa_app.data.tables.sources import Sources
from floa_app.data.tables.stack import Stack
from floa_app.support.errors import InputError


def table_data(sources: Sources, stored: Schema | None = None) -> Data:
    """Read by `stored`, or by the initial model's preprocessing, or by one that is fitted now.

    Sites are surveyed first.
    """
    if not (sources.settings.data.survey and sources.settings.data.has_sites):
        return _read(sources, stored)
    sources, warnings = without_held_back(sources, survey := survey_of(sources))
    data = _read(sources, stored)
    return replace(data, warnings=(*warnings, *data.warnings), survey=survey.as_record())


def _read(sources: Sources, stored: Schema | None) -> Data:
    if not (encoding := stored_encoding.given(sources, stored)):
        return _fitted(sources)
    settings, stack = sources.settings, sources.stack(encoding)
    classes = stored_encoding.classes_in(stack, encoding, settings)
    if not stored:  # the initial model's table may have had other people, or none
        names = _screened(sources, Fitter(stack, sources.labels, settings), classes).groups
        encoding = encoding.model_copy(update={"groups": list(names) or None})
    stored_encoding.require_its_columns(stack, encoding)
    division = sources.divide(stack, classes, groups_in(stack, encoding.groups))
    stored_encoding.check_inputs(stack, encoding, division, settings)
    return _encoded(sources, stack, encoding, division)


def _fitted(sources: Sources) -> Data:
    """The rows for testing are set aside before anything is fitted."""
    stack = sources.stack()
    fitter = Fitter(stack, sources.labels, sources.settings)
    screened = _screened(sources, fitter, fitter.classes)
    stack.warnings += [] if sources.settings.data.text_column else screened.notes()
    division = sources.divide(stack, fitter.classes, groups_in(stack, screened.groups))
    left_out = screened.left_out
    encoding = fitter.fit(division.kept, [own for own in fitter.candidates if own not in left_out])
    encoding.groups = list(screened.groups) or None
    if sources.settings.has_own_data:
        encoding = Pruning(stack, division.kept, division.groups).of(encoding)
    if not encoding.features:
        causes = [own for own in stack.warnings if own.startswith("Left out")]
        raise InputError(" ".join(["no column is left to predict from.", *causes]))
    needs_a_layer = partial(_needs_a_layer, stack, encoding, division)
    if model := table_model(sources.settings, len(division.kept), needs_a_layer):
        encoding = Shaping(stack, division.kept, division.groups).of(encoding, model)
    return _encoded(sources, stack, encoding, division)


def _needs_a_layer(stack: Stack, encoding: TableEncoding, division: Division) -> bool:
    """A regression always gains by one, and a few survival times never."""
    if not encoding.classes:
        return not encoding.survival
    rows = concatenated([encoding.examples(cells) for cells in stack.parts])
    rows = rows.at(torch.from_numpy(division.kept))
    owners = division.sites.of_train if division.sites else np.zeros_like(division.kept)
    if division.groups is not None:  # one row of each person, whom a kernel would recognise
        firsts = np.unique(division.groups[division.kept], return_index=True)[1]
        rows, owners = rows.at(torch.from_numpy(firsts)), owners[firsts]
    sites = rows_by_site(owners, owners.max() + 1)
    return is_curved(rows.inputs.numpy(), rows.targets.numpy(), sites)


def _screened(sources: Sources, fitter: Fitter, classes: np.ndarray | None) -> Screened:
    """A benchmark keeps all of its columns, as its published results did."""
    settings, stack = sources.settings, fitter.stack
    if not settings.has_own_data:
        return Screened(stack.columns_in(settings.data.group_column))
    next_word = settings.data.objective == "next-word"
    outcomes = None if next_word else outcomes_of(stack, sources.labels[0], classes)
    return Screening(stack, settings, outcomes, sources.sites_of(stack)).of(fitter.candidates)


def _encoded(sources: Sources, stack: Stack, encoding: TableEncoding, division: Division) -> Data:
    settings = sources.settings
    every, sites = concatenated([encoding.examples(cells) for cells in stack.parts]), division.sites
    if sources.test is None:
        train, held = (every.at(torch.from_numpy(rows)) for rows in (division.kept, division.held))
        tested = stack
    else:
        tested = Stack([cells := sources.cells(sources.test, stack.warnings, encoding)])
        train, held = every, encoding.examples(cells)
        if sites:
            sites = site_tables.with_tested(sites, cells, settings.data, encoding)
    if encoding.groups and {*encoding.groups} <= {*tested.columns}:
        stack.warnings += _on_groups(stack, tested, encoding.groups, division)
    next_word = "next-word" if settings.data.objective == "next-word" else ""
    return Data(
        train,
        held,
        encoding.classes,
        encoding.model_dump(exclude_none=True),
        sites,
        warnings=tuple(stack.warnings),
        objective=SURVIVAL if encoding.survival else next_word,
        row_groups=None if division.groups is None else division.groups[division.kept],
    )


def _on_groups(stack: Stack, tested: Stack, names: list[str], division: Division) -> list[str]:
    """A test set that the user chose stays as it is: it may be the same people's later visits."""
    known = {*keys_of(stack, names)[division.kept]} - {""}
    keys = keys_of(tested, names)[division.held if tested is stack else slice(None)]
    if not (count := sum(key in known for key in keys)):
        return []
    return [
        f"{count:,} of the {len(keys):,} rows that you gave for testing have the same "
        f"{listed(names)} as a training row, so the figures may not hold for new people."
    ]
