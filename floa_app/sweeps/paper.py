"""A preset's cells beside the paper's: its figure for each, and the settings that differ."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from floa_app.support.errors import InputError
from floa_app.sweeps.cells import Cell, settings_at
from floa_app.sweeps.grid import Labels, Point, label_of, points
from floa_app.sweeps.identity import NO_PART_OF_A_RESULT
from floa_app.sweeps.plan import Paper, Plan

_NOT_COMPARED = {*NO_PART_OF_A_RESULT, "seed"}


@dataclass
class Comparison:
    full: Plan
    """The preset as it is written, at the paper's scale."""
    paper: Paper

    @cached_property
    def _figures(self) -> dict[tuple[str, ...], float]:
        if not self.paper.figures:
            return {}
        axes = [
            [label for label in self.full.grid.get(name, ()) if label not in self.paper.same]
            for name in self.paper.axes
        ]
        places = list(itertools.product(*axes))
        if len(places) != len(self.paper.figures):
            raise InputError(
                f"paper.figures has {len(self.paper.figures)} numbers, "
                f"but paper.axes span {len(places)} cells"
            )
        return dict(zip(places, self.paper.figures, strict=True))

    def figure(self, labels: Labels) -> float | None:
        """A smaller sweep that lacks an axis is compared with that axis's first label."""
        place = []
        for name in self.paper.axes:
            first = next(iter(self.full.grid.get(name, [""])))
            label = labels.get(name, first)
            unattacked = name == "attack" and label == "none" and label not in self.full.grid[name]
            place.append(first if unattacked else self.paper.same.get(label, label))
        figure = self._figures.get(tuple(place), math.nan)
        return None if math.isnan(figure) else figure

    def describe(self, plan: Plan, cells: Sequence[Cell]) -> dict[str, Any]:
        return {
            "source": self.paper.source,
            "claim": self.paper.claim,
            "differs": [*self._differences(plan, cells), *self.paper.differs],
        }

    def _nearest(self, labels: Labels) -> Point:
        grid = {}
        for name, axis in self.full.grid.items():
            label = labels[name] if labels.get(name) in axis else next(iter(axis))
            grid[name] = {label: axis[label]}
        return next(points(grid))

    def _differences(self, plan: Plan, cells: Sequence[Cell]) -> list[str]:
        found: dict[str, tuple[dict[str, None], dict[str, None]]] = {}
        for cell in cells:
            theirs = settings_at(self.full, self._nearest(cell.labels))[1].as_config()
            for key, value in cell.settings.as_config().items():
                if value != theirs[key] and key not in _NOT_COMPARED:
                    here, there = found.setdefault(key, ({}, {}))
                    here[label_of(value)] = there[label_of(theirs[key])] = None
        lines = [
            f"{key} is {', '.join(here)} here, and {', '.join(there)} at the paper's scale."
            for key, (here, there) in found.items()
        ]
        for name, axis in self.full.grid.items():
            if lacking := [label for label in axis if label not in plan.grid.get(name, axis)]:
                lines.append(f"Not run: {name} = {', '.join(lacking)}.")
        return lines
