"""Find every cell's bad input before any cell runs."""

import json
from collections.abc import Callable, Sequence

import torch

from floa_app.assembly.choices import choices_for
from floa_app.assembly.experiment import assemble_on, check_before_data
from floa_app.assembly.plugins import make_own_code_importable
from floa_app.assembly.privacy import require_own_root
from floa_app.assembly.problem import Problem, check_names, load_problem
from floa_app.assembly.warnings import warnings_about
from floa_app.data.choosing import chooses_recipe, table_model
from floa_app.settings.fields import Trait
from floa_app.settings.model import Settings, keys_of
from floa_app.simulation.detectors import needs_detector
from floa_app.support.errors import InputError
from floa_app.sweeps.cells import Cell
from floa_app.sweeps.studies import adapted

_SHOWN = 10
_OF_A_PROBLEM = keys_of(Trait.PROBLEM)


def check_cells(cells: Sequence[Cell], study: str, with_data: bool) -> list[str]:
    """Returns the warnings."""
    warnings: list[str] = []
    _check_each(cells, lambda settings: _check_settings(adapted(study, settings)))
    if with_data:
        loader = _Loader()
        in_order = sorted(cells, key=lambda cell: _problem_key(cell.settings))
        _check_each(in_order, lambda own: warnings.extend(_check_data(study, own, loader)))
    return list(dict.fromkeys(warnings))[:_SHOWN]


def _check_each(cells: Sequence[Cell], check: Callable[[Settings], None]) -> None:
    causes: dict[str, list[Cell]] = {}
    for cell in cells:
        try:
            check(cell.settings)
        except InputError as error:
            causes.setdefault(str(error), []).append(cell)
    if causes:
        lines = [
            f"  {cause}\n    in {own[0]}" + (f", and {len(own) - 1} more" if own[1:] else "")
            for cause, own in list(causes.items())[:_SHOWN]
        ]
        count = sum(map(len, causes.values()))
        raise InputError("\n".join([f"{count} of {len(cells)} cells cannot run:", *lines]))


def _check_settings(settings: Settings) -> None:
    make_own_code_importable(settings.run.include)
    check_names(settings)
    check_before_data(settings)


def _problem_key(settings: Settings) -> str:
    choice = table_model(settings, 0, lambda: False), chooses_recipe(settings)
    return json.dumps([settings.as_config(_OF_A_PROBLEM), choice])


class _Loader:
    """Keeps the last data and model, or why they could not be had."""

    def __init__(self) -> None:
        self._last: dict[str, Problem | InputError] = {}

    def __call__(self, settings: Settings) -> Problem:
        if (key := _problem_key(settings)) not in self._last:
            self._last.clear()
            try:
                self._last[key] = load_problem(settings, torch.device("cpu"))
            except InputError as error:
                self._last[key] = error
        if isinstance(found := self._last[key], InputError):
            raise found
        return found


def _check_data(study: str, settings: Settings, load: _Loader) -> list[str]:
    settings = adapted(study, settings)
    require_own_root(settings)
    if needs_detector(settings):  # it is trained when the cell runs
        settings = settings.changed(strategy="fedavg", strategy_options="")
    problem = load(settings)
    settings = settings.with_defaults(choices_for(settings, problem.data))
    return warnings_about(settings, assemble_on(settings, problem))
