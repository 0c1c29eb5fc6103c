"""Choose settings by their score on validation data, which is set aside from the training data."""

from dataclasses import dataclass
from statistics import fmean

from floa_app.support.errors import InputError
from floa_app.sweeps.cells import Cell, cells_at
from floa_app.sweeps.folder import SweepFolder
from floa_app.sweeps.grid import LARGEST_GRID, Point, Values, describe_labels, points
from floa_app.sweeps.identity import Keys
from floa_app.sweeps.plan import Plan

_SCORES = ("validation-accuracy", "validation-r2")


@dataclass(frozen=True)
class Candidate:
    label: str
    values: Values
    cells: list[Cell]

    def score(self, folder: SweepFolder) -> float | None:
        """The mean over its cells. One that failed or diverged in any has none."""
        summaries = [folder.finished(cell.key) or {} for cell in self.cells]
        scores = [own[name] for own in summaries for name in _SCORES if own.get(name) is not None]
        return fmean(scores) if len(scores) == len(summaries) else None


Contests = dict[str, list[Candidate]]
"""The candidates for each label of the tuned axis."""


def contests_of(plan: Plan, keys: Keys) -> Contests:
    if (tuning := plan.tuning) is None:
        return {}
    contests: Contests = {}
    total = 0
    for label in plan.grid[tuning.each] if tuning.each else [""]:
        own = {tuning.each: {label: plan.grid[tuning.each][label]}} if tuning.each else {}
        places = list(points(plan.grid | tuning.on | own))
        tried = [
            *points(tuning.candidates),
            *(points(tuning.also[label]) if label in tuning.also else ()),
        ]
        if (total := total + len(tried) * len(places)) > LARGEST_GRID:
            raise InputError(f"the tuning may have {LARGEST_GRID:,} cells at most")
        contests[label] = [
            _candidate(plan, point, places, keys, tuning.validation_fraction) for point in tried
        ]
    return contests


def _candidate(
    plan: Plan, point: Point, places: list[Point], keys: Keys, share: float
) -> Candidate:
    if fixed := [
        key
        for key in point.values
        if key == "seed" or (key in plan.grid and not key.endswith("-options"))
    ]:
        raise InputError(f"{fixed[0]} cannot be tuned: it is the seed, or an axis of the grid")
    named = [Point(place.labels | point.labels, place.values) for place in places]
    values = point.values | {"validation-fraction": share}
    return Candidate(
        describe_labels(point.labels) or "as given",
        point.values,
        cells_at(plan, named, keys, lambda _: values),
    )


def winner(candidates: list[Candidate], folder: SweepFolder) -> Candidate | None:
    """The best, once all have been tried. Of equals the first wins."""
    if not all(folder.summary(cell.key) for own in candidates for cell in own.cells):
        return None
    scored = [(score, own) for own in candidates if (score := own.score(folder)) is not None]
    return max(scored, key=lambda pair: pair[0])[1] if scored else None
