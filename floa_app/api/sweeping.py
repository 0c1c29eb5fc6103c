"""A grid of runs from Python."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import joblib
import numpy as np
from rich.console import Console

from floa_app.api.isolation import Scope
from floa_app.api.keywords import Translator, Values, label_for
from floa_app.api.results import SweepResult
from floa_app.api.running import copies_folder, keeps_folder
from floa_app.settings.fields import Trait
from floa_app.settings.model import keys_of
from floa_app.settings.reading import with_canonical_keys
from floa_app.support.errors import InputError
from floa_app.sweeps.grid import Axis, label_of
from floa_app.sweeps.plan import Plan, ReportLayout
from floa_app.sweeps.progress import say
from floa_app.sweeps.sweep import Sweep
from floa_app.sweeps.worker import CellJob, run_job


def sweep(
    grid: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    /,
    *,
    small: bool = False,
    workers: int = 1,
    progress: bool = True,
    **settings: Any,
) -> SweepResult:
    """Run every combination of some settings, as `floa sweep` does.

    All cells are checked before the first one starts, and one that fails does not stop the rest.
    With `output_dir` it also writes the report, and skips the cells that have finished before.

    Args:
        grid: A sweep file or a preset's name. Or a dict of axes: a setting with a list of
            values, a setting with a dict of labelled values, or a name of your choice with a
            dict of labelled variants, each a dict of settings.
        small: Use the file's `[small]` table.
        workers: So many cells run at once, in processes of their own. With 1 they run in this one.
        progress: Show how far it is.
        **settings: As for `run`. A list or a range makes an axis, as does a dict of labelled
            strategies, attacks or models. Where a setting itself takes a list, use `grid`.

    Raises:
        InputError: A cell's settings or data are bad. An error in your own code is raised as it
            is, with its traceback.

    Examples:
        >>> grid = sweep(
        ...     strategy=["fedavg", "median"], seed=[0, 1], num_server_rounds=2, progress=False
        ... )
        >>> list(grid.summary.groupby("strategy")["accuracy"].mean().index)
        ['fedavg', 'median']
    """
    if not isinstance(workers, int) or workers < 1:
        raise InputError(f"workers = {workers!r}: it should be a whole number, at least 1")
    is_kept = keeps_folder(settings)
    with tempfile.TemporaryDirectory(prefix="floa-") as scratch, Scope().entered():
        planned = _planned(grid, small, settings, Translator(copies_folder() if is_kept else None))
        if not is_kept:
            planned.plan.overrides["output-dir"] = f"{scratch}/sweep"
        planned.console = Console(quiet=not progress, force_jupyter=False)
        planned.run_in(_Workers(workers), is_kept)
        if is_kept:
            from floa_app.reports.writing import write_report  # matplotlib is slow to import

            write_report(planned.folder.path, lambda _: None)
            say(planned.console, f"Report: {planned.folder.path / 'report.html'}")
        return SweepResult(planned.folder.path, is_kept)


def _planned(grid: Any, small: bool, keywords: Values, translator: Translator) -> Sweep:
    keywords = with_canonical_keys(keywords.items())
    if keywords.get("ray-address"):
        raise InputError("a sweep from Python stays on this machine; for a cluster use floa sweep")
    is_file = isinstance(grid, str | os.PathLike)
    if small and not is_file:
        raise InputError("small needs a sweep file or a preset")
    if not is_file and not isinstance(grid, Mapping | None):
        raise InputError(
            f"the grid must be a dict, a file or a preset, not a {type(grid).__name__}"
        )
    listed = [(key, own) for key, own in keywords.items() if _is_axis(key, own)]
    entries = with_canonical_keys([*({} if is_file else grid or {}).items(), *listed])
    plain = translator.values({k: v for k, v in keywords.items() if k not in dict(listed)})
    axes = {name: _axis(name, own, translator) for name, own in entries.items()}
    if both := sorted(axes.keys() & plain.keys()):
        raise InputError(f"{both[0]} is set twice")
    if not is_file:
        return Sweep(Plan("sweep", "Sweep", "run", plain, axes, ReportLayout()))
    planned = Sweep.read(os.fspath(grid), small=small)
    own = planned.plan.grid
    for name in own.keys() & (axes.keys() | plain.keys()):  # as KEY=VALUE picks from an axis
        picked = axes.get(name) or _axis(name, [plain.pop(name)], translator)
        axes[name] = {label: own[name].get(label, values) for label, values in picked.items()}
    return replace(planned, plan=replace(planned.plan, grid=own | axes, overrides=plain))


def _is_axis(key: str, value: Any) -> bool:
    if isinstance(value, Mapping):
        return key != "sites" and not key.endswith("-options")
    is_data = isinstance(value, tuple) and key.endswith("dataset")
    is_list = isinstance(value, list | tuple | range | np.ndarray)
    is_options = key.endswith("-options") and is_list and any(isinstance(v, dict) for v in value)
    return is_options or (is_list and not is_data and key not in keys_of(Trait.LIST))


def _axis(name: str, entries: Any, translator: Translator) -> Axis:
    is_labelled = isinstance(entries, Mapping)
    if not is_labelled and not isinstance(entries, list | tuple | range | np.ndarray):
        entries = [entries]
    axis: Axis = {}
    for label, entry in entries.items() if is_labelled else ((None, own) for own in entries):
        is_variant = isinstance(entry, Mapping) and _is_axis(name, entry)
        if is_variant and not is_labelled:
            raise InputError(f"the variants of {name} need labels: give a dict of them")
        values = translator.values(entry if is_variant else {name: entry})
        label = _label(entry, values.get(name, ""), axis) if label is None else label_of(label)
        if label in axis:
            raise InputError(f"the axis {name} has {label!r} twice")
        axis[label] = values
    if not axis:
        raise InputError(f"the axis {name} is empty")
    return axis


def _label(entry: Any, value: Any, taken: Axis) -> str:
    """An object goes by its name, which is numbered if another has it too."""
    if isinstance(entry, str | int | float | list | dict | os.PathLike | np.generic | None):
        return label_of(value)
    labels = (f"{label_for(entry)}-{k}" if k > 1 else label_for(entry) for k in count(1))
    return next(own for own in labels if own not in taken)


@dataclass(frozen=True)
class _Workers:
    """Ray would change the caller's process in ways that outlast the call."""

    slots: int

    def run(self, jobs: Sequence[CellJob]) -> Iterator[CellJob]:
        if self.slots == 1:
            return map(_work, jobs)
        parallel = joblib.Parallel(self.slots, return_as="generator_unordered")
        return iter(parallel(map(joblib.delayed(_work), jobs)))


def _work(job: CellJob) -> CellJob:
    with (scope := Scope()).entered():
        scope.seed(job.cell.settings.run.seed)
        run_job(job)
    return job
