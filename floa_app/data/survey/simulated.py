"""The survey of a simulation's sites, which leaves out those that it holds back."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace

import numpy as np

from floa_app.data.names import folded, in_natural_order, names_in
from floa_app.data.survey.comparing import Survey
from floa_app.data.survey.describing import describe_table
from floa_app.data.tables.cells import Cells
from floa_app.data.tables.files import Sheet
from floa_app.data.tables.sources import Sources
from floa_app.data.tables.stack import Stack
from floa_app.settings.lists import joined
from floa_app.support.errors import InputError


def survey_of(sources: Sources, is_strict: bool = False) -> Survey:
    """Each site answers as a real one would. An unreadable one fails only if it `is_strict`."""
    settings, answers = sources.settings, {}
    spec = settings.data
    ignored = joined(filter(None, [*names_in(spec.ignore_columns), *names_in(spec.site_column)]))
    for site, tables in _tables_by_site(sources).items():
        present = [
            own for own in names_in(ignored, tables[0].frame.columns) if own in tables[0].frame
        ]
        own = settings.changed(site_column="", ignore_columns=joined(present))
        with nullcontext() if is_strict else suppress(InputError):
            answer = describe_table(Sources(tables, None, sources.labels, own))
            answers[site] = answer.model_copy(
                update={"confirmed": [*_confirmed(spec.confirmed, site)]}
            )
    return Survey(answers)


def without_held_back(sources: Sources, survey: Survey) -> tuple[Sources, list[str]]:
    """The sources without those sites' rows, and a warning for each."""
    if not (held := survey.held_back):
        return sources, []
    warnings = [
        f"{site} is held back: {why}. Mend its data, or set {to_confirm(survey, site)}."
        for site, why in held.items()
    ]
    if len(held) == len(survey.answers):
        raise InputError(" ".join(["the survey holds back every site.", *warnings]))
    if files := sources.files:
        names = [name for name in files.names if name not in held]
        kept = [k for k, part in enumerate(files.parts) if files.names[part.site] in names]
        parts = [
            replace(files.parts[k], site=names.index(files.names[files.parts[k].site]))
            for k in kept
        ]
        files = replace(files, names=names, parts=parts)
        return replace(sources, tables=[sources.tables[k] for k in kept], files=files), warnings
    (table,) = sources.tables
    frame = table.frame[~np.isin(_sites_of_rows(sources), list(held))]
    return replace(sources, tables=[table.with_frame(frame)]), warnings


def to_confirm(survey: Survey, site: str) -> str:
    """The setting by which that site would train as it is."""
    faults = (own for own in survey.faults if own.site == site and not own.is_excused)
    return f"confirmed={joined(f'{site}:{own.column}' for own in faults)!r}"


def _confirmed(setting: str, site: str) -> Iterator[str]:
    for item in names_in(setting):
        yield item.removeprefix(f"{folded(site)}:").strip()


def _tables_by_site(sources: Sources) -> dict[str, list[Sheet]]:
    if files := sources.files:
        pairs = [*zip(files.parts, sources.tables, strict=True)]
        return {
            name: [table for part, table in pairs if part.site == k]
            for k, name in enumerate(files.names)
        }
    (table,), sites = sources.tables, _sites_of_rows(sources)
    names = sorted({*sites} - {""}, key=in_natural_order)
    return {name: [table.with_frame(table.frame[sites == name])] for name in names}


def _sites_of_rows(sources: Sources) -> np.ndarray:
    """Each row's site, as the table spells it most often."""
    stack = Stack([Cells(sources.tables[0], sources.conventions)])
    column = stack.columns_in(sources.settings.data.site_column)[0]
    found = stack.categories(column, as_written=True)
    spellings = stack.spellings(column, found) | {"": ""}
    return np.array([spellings[own] for own in found], object)
