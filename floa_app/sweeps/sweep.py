"""`floa sweep`: check all cells, tune, and run those that are not finished."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from rich.console import Console

from floa_app.runs.migration import note_algorithm
from floa_app.settings.model import Settings, validate
from floa_app.support.errors import InputError
from floa_app.support.files import make_folder
from floa_app.support.spreadsheets import one_line
from floa_app.sweeps.attack_options import OPTIONS
from floa_app.sweeps.cells import Cell, distinct, reported_cells
from floa_app.sweeps.checking import check_cells
from floa_app.sweeps.folder import SweepFolder
from floa_app.sweeps.identity import Keys
from floa_app.sweeps.paper import Comparison
from floa_app.sweeps.plan import Plan, locate, read_plan, with_arguments
from floa_app.sweeps.pool import Share, pool_for
from floa_app.sweeps.progress import counted, follow, say
from floa_app.sweeps.tuning import Candidate, Contests, contests_of, winner
from floa_app.sweeps.worker import CellJob, Workers


@dataclass(frozen=True)
class Shard:
    number: int = 1
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if match is None or not 1 <= int(match[1]) <= int(match[2]):
            raise InputError(f"--shard is K/N with K from 1 to N, as in 1/4, not {text!r}")
        return cls(int(match[1]), int(match[2]))

    def of(self, cells: Sequence[Cell]) -> list[Cell]:
        return list(cells[self.number - 1 :: self.count])


@dataclass
class Sweep:
    plan: Plan
    comparison: Comparison | None = None
    console: Console = field(default_factory=Console)
    _keys: Keys = field(default_factory=Keys)

    @classmethod
    def read(cls, name: str, arguments: Sequence[str] = (), small: bool = False) -> "Sweep":
        """`name` is a file's path, or a preset's name."""
        plan = read_plan(path := locate(name), small)
        comparison = Comparison(read_plan(path), plan.paper) if plan.paper else None
        return cls(with_arguments(plan, arguments), comparison)

    @cached_property
    def folder(self) -> SweepFolder:
        path = Path(self._common.run.output_dir or f"runs/{self.plan.name}")
        return SweepFolder(path.absolute())

    @cached_property
    def _common(self) -> Settings:
        return validate(self.plan.settings | self.plan.overrides)

    @cached_property
    def _contests(self) -> Contests:
        return contests_of(self.plan, self._keys)

    @cached_property
    def trials(self) -> list[Cell]:
        """The cells on which settings are chosen."""
        return distinct(c for own in self._contests.values() for one in own for c in one.cells)

    def cells(self) -> tuple[list[Cell], list[Cell]]:
        """All reported cells, and those of them that wait for no choice."""
        winners = self._winners()
        cells = reported_cells(self.plan, self._keys, {k: w.values for k, w in winners.items()})
        tuning = self.plan.tuning
        return cells, [c for c in cells if not tuning or c.labels.get(tuning.each, "") in winners]

    def check(self, with_data: bool) -> None:
        self.folder.require_free()
        cells = distinct(self.cells()[0])
        self._manifest()
        left = self._unfinished([*self.trials, *cells])
        for warning in check_cells(left, self.plan.study, with_data):
            say(self.console, f"Warning: {one_line(warning)}")
        tuning = f" and {len(self.trials)} for tuning" if self.trials else ""
        done = len(self.trials) + len(cells) - len(left)
        say(self.console, f"{self.plan.title}: {counted(cells)}{tuning}, {done} finished")
        if stale := list(filter(self._is_superseded, left)):
            say(
                self.console,
                f"The algorithm of {counted(stale)} has changed. They run again, and their "
                "earlier results move to superseded/.",
            )

    def run(self, shard: Shard, share: Share) -> bool:
        """Whether all of the shard's cells have a result."""
        return self._run_all(shard, lambda: pool_for(self._common, share, self._shared()))

    def run_in(self, workers: Workers, names_folder: bool) -> bool:
        """The whole sweep, without Ray."""
        return self._run_all(Shard(), lambda: nullcontext(workers), names_folder)

    def _run_all(
        self,
        shard: Shard,
        start_pool: Callable[[], AbstractContextManager[Workers]],
        names_folder: bool = True,
    ) -> bool:
        self.check(with_data=True)
        if names_folder:
            say(self.console, f"Sweep folder: {self.folder.path}")
        cells = [*self.trials, *self.cells()[0]]
        make_folder(self.folder.path, any(cell.settings.is_confidential for cell in cells))
        self.folder.write(self._manifest())
        (self.folder.path / "cells").mkdir(exist_ok=True)
        with ExitStack() as stack:
            pool = cache(lambda: stack.enter_context(start_pool()))
            # Each shard needs every choice. It starts on its own trials, and then finds most done.
            self._run(distinct([*shard.of(self.trials), *self.trials]), "Tuning", pool)
            self.folder.write(self._manifest())
            for label in self._contests.keys() - self._winners().keys():
                say(self.console, f"No candidate of {label or 'the tuning'} has a score")
            cells, ready = self.cells()
            own = shard.of(cells)
            chosen = {cell.key for cell in ready}
            self._run([cell for cell in distinct(own) if cell.key in chosen], "Running", pool)
        return not self._unfinished([*self.trials, *own])

    def _run(self, cells: Sequence[Cell], verb: str, pool: Callable[[], Workers]) -> None:
        for cell in cells:
            note_algorithm(self.folder.cell(cell.key), self._keys.algorithm(cell.settings))
        jobs = [
            CellJob(c, self.plan.study, self.folder, Path.cwd()) for c in self._unfinished(cells)
        ]
        if jobs:
            say(self.console, f"{verb}: {counted(jobs)}, {pool().slots} at a time")
            list(follow(self.console, pool().run(jobs), len(jobs)))

    def _unfinished(self, cells: Sequence[Cell]) -> list[Cell]:
        return [c for c in cells if not self.folder.has_result(c.key) or self._is_superseded(c)]

    def _is_superseded(self, cell: Cell) -> bool:
        return self.folder.is_superseded(cell.key, self._keys.algorithm(cell.settings))

    def _winners(self) -> dict[str, Candidate]:
        found = {label: winner(own, self.folder) for label, own in self._contests.items()}
        return {label: one for label, one in found.items() if one}

    def _shared(self) -> list[Path]:
        code = {file for cell in self.cells()[0] for file in self._keys.code(cell.settings)[:1]}
        return [self.folder.manifest, Path.cwd(), *sorted(code)]

    def _manifest(self) -> dict[str, Any]:
        (cells, ready), winners, comparison = self.cells(), self._winners(), self.comparison
        chosen = {cell.key for cell in ready}
        axes = {name: list(axis) for name, axis in self.plan.grid.items()}
        layout = self.plan.layout.model_dump()
        if self.plan.options:
            axes[OPTIONS] = list(dict.fromkeys(cell.labels[OPTIONS] for cell in cells))
            layout["worst"].append(OPTIONS)
        return {
            "title": self.plan.title,
            "study": self.plan.study,
            "axes": axes,
            "report": layout,
            "paper": comparison.describe(self.plan, cells) if comparison else None,
            "tuning": [
                {
                    "for": label,
                    "candidate": candidate.label,
                    "score": candidate.score(self.folder),
                    "chosen": candidate is winners.get(label),
                    "keys": [cell.key for cell in candidate.cells],
                }
                for label, candidates in self._contests.items()
                for candidate in candidates
            ],
            "cells": [
                {
                    "labels": cell.labels,
                    "key": cell.key if cell.key in chosen else None,
                    "settings": cell.settings.unusual(),
                    "paper": comparison.figure(cell.labels) if comparison else None,
                }
                for cell in cells
            ],
        }
