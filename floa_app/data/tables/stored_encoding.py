"""A table's preprocessing from an earlier run or model, and whether the table still fits it.

A run that goes on needs the table that it had. One that starts from `initial-model` may have a
new table, with only some of the classes, other scales, and categories of its own.
"""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from floa_app.data.names import listed, names_in
from floa_app.data.schema import Schema
from floa_app.data.sites import Division
from floa_app.data.stored import initial_description
from floa_app.data.tables.columns import Column
from floa_app.data.tables.encoding import TableEncoding, require_columns
from floa_app.data.tables.pruning import Pruning
from floa_app.data.tables.sources import Sources
from floa_app.data.tables.stack import Stack
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError

_FARTHEST = 5.0  # the root mean square of a standardised column, which was 1 when it was fitted


def given(sources: Sources, stored: Schema | None) -> TableEncoding | None:
    """The preprocessing in `stored`, or else in the initial model, if that has a table's."""
    settings, description = (
        sources.settings,
        stored or initial_description(sources.settings.training),
    )
    if not description or description["preprocessing"].get("kind") != "table":
        if stored:
            raise InputError("it is a table, and the run began on data of another kind")
        return None
    encoding = TableEncoding.model_validate(description["preprocessing"])
    if (labels := [own.name for own in encoding.targets]) != list(sources.labels):
        raise InputError(
            f"the label is {listed(sources.labels)}, and {_owner(settings)} has {listed(labels)}"
        )
    objective = "classification" if encoding.classes else "regression"
    objective = "survival" if encoding.survival else objective
    if settings.data.objective not in ("auto", "next-word", objective):
        raise InputError(
            f"objective is {settings.data.objective}, and {_owner(settings)} a {objective}"
        )
    inputs = {own.name for own in encoding.features}
    if ignored := inputs.intersection(names_in(settings.data.ignore_columns, inputs)):
        raise InputError(f"{_owner(settings)} needs {listed(sorted(ignored))} of ignore-columns")
    return encoding if stored else encoding.model_copy(update={"keeps_totals": None})


def classes_in(stack: Stack, encoding: TableEncoding, settings: Settings) -> np.ndarray | None:
    """Each row's class, unless it is a regression."""
    if not encoding.classes:
        return None
    label = encoding.targets[0]
    found = stack.categories(label.name, bool(label.as_written))
    present = dict.fromkeys(found)
    new, gone = [own for own in present if own not in encoding.classes], _gone(label, present)
    if new or (gone and not settings.training.initial_model):
        spellings = stack.spellings(label.name, found)
        changes = _changes([spellings[own] for own in new], gone)
        raise InputError(
            f"the classes of {label.name!r} are not those of {_owner(settings)}: {changes}"
        )
    return found


def require_its_columns(stack: Stack, encoding: TableEncoding) -> None:
    grouping = [Column(name=name) for name in encoding.groups or ()]
    require_columns(stack.parts[0], [*encoding.features, *grouping])


def check_inputs(
    stack: Stack, encoding: TableEncoding, division: Division, settings: Settings
) -> None:
    """Refuse a column that has other categories, or another scale altogether."""
    for column in encoding.features:
        if column.categories is not None:
            _check_categories(stack, column, division, settings)
        elif not column.text and not settings.training.initial_model:
            values = stack.joined(column.values)[division.kept]
            distances = np.abs(values[~np.isnan(values)] - column.mean) / column.std
            if (distances**2).sum() > _FARTHEST**2 * len(distances):
                raise InputError(
                    f"the column {column.name!r} has another scale than in {_owner(settings)}, "
                    f"where its mean was {column.mean:.6g} and its deviation {column.std:.6g}"
                )


def _check_categories(stack: Stack, column: Column, division: Division, settings: Settings) -> None:
    counts = Counter(stack.categories(column.name, bool(column.as_written))[division.kept])
    known, gone = set(column.categories or ()), _gone(column, counts)
    new = sorted(Pruning(stack, division.kept, division.groups).common_categories(column) - known)
    if len(gone) == len(known) or (gone and new and not settings.training.initial_model):
        raise InputError(
            f"the categories of {column.name!r} are not those of {_owner(settings)}: "
            f"{_changes(new, gone)}"
        )
    if new and settings.training.initial_model:
        stack.warnings.append(
            f"In the column {column.name!r}, {sum(counts[own] for own in new):,} rows have "
            "categories for which the initial model has no input, so they count as unknown."
        )


def _gone(column: Column, present: Iterable[str]) -> list[str]:
    found, pairs = set(present), zip(column.categories or (), column.shown_categories, strict=True)
    return [shown for category, shown in pairs if category not in found]


def _changes(new: list[str], gone: list[str]) -> str:
    changes = [f"it now has {listed(new)}"] if new else []
    return ", and ".join([*changes, f"it no longer has {listed(gone)}"] if gone else changes)


def _owner(settings: Settings) -> str:
    return "the initial model" if settings.training.initial_model else "the stored run"
