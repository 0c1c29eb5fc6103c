"""The runs that a plan asks for."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from floa_app.settings.model import Settings, validate
from floa_app.support.errors import InputError, blame
from floa_app.sweeps.attack_options import OPTIONS, setting_of
from floa_app.sweeps.grid import (
    Labels,
    Point,
    Values,
    describe_labels,
    label_of,
    overlaid,
    points,
    require_few,
)
from floa_app.sweeps.identity import Keys
from floa_app.sweeps.plan import Plan

# Checkpoints cost a short run more than they save, and a killed cell just starts again.
_DEFAULTS = {"checkpoint-every": 0}
_UNATTACKED = {"attack": "none", "attack-options": ""}
_NOT_ON_AN_AXIS = ("output-dir", "ray-address", "resume", "resume-from", "engine")


@dataclass(frozen=True)
class Cell:
    labels: Labels
    settings: Settings
    key: str

    def __str__(self) -> str:
        return describe_labels(self.labels) or "the only cell"


def settings_at(plan: Plan, point: Point, chosen: Values | None = None) -> tuple[Labels, Settings]:
    """With no attackers all attacks are the same run, which is labelled `none`."""
    with blame(describe_labels(point.labels) or plan.name):
        if misplaced := [key for key in _NOT_ON_AN_AXIS if key in point.values]:
            raise InputError(f"{misplaced[0]} cannot differ between cells")
        given = _DEFAULTS | plan.settings | point.values | plan.overrides
        settings = validate(overlaid(given, chosen or {}))
        if settings.run.engine != "local":
            raise InputError("each cell of a sweep runs on the local engine; leave engine out")
    if settings.threat.attack_fraction or settings.threat.attack_sites:
        return point.labels, settings
    labels = point.labels
    if "attack" in labels and "attack-fraction" in labels:
        labels = labels | {"attack": "none"}
    return labels, settings.changed(**_UNATTACKED)


def cells_at(
    plan: Plan, places: Iterable[Point], keys: Keys, chosen: Callable[[Labels], Values]
) -> list[Cell]:
    cells: dict[tuple[str, ...], Cell] = {}
    for point in places:
        labels, settings = settings_at(plan, point, chosen(point.labels))
        cell = Cell(labels, settings, keys.of(settings, plan.study))
        if cells.setdefault(tuple(labels.values()), cell).key != cell.key:
            raise InputError(f"different cells have no attackers, and so the same name: {cell}")
    return list(cells.values())


def reported_cells(plan: Plan, keys: Keys, choices: Mapping[str, Values]) -> list[Cell]:
    """`choices` has the tuned settings for each label of the tuned axis."""
    each = plan.tuning.each if plan.tuning else ""

    def chosen(labels: Labels) -> Values:
        return choices.get(labels.get(each, ""), {})

    if not plan.options:
        return cells_at(plan, points(plan.grid), keys, chosen)
    tries = [(point, _options_at(plan, point)) for point in points(plan.grid)]
    require_few(sum(len(texts) for _, texts in tries))
    places = (
        Point(point.labels | {OPTIONS: label_of(text)}, point.values)
        for point, texts in tries
        for text in texts
    )
    return cells_at(plan, places, keys, lambda own: overlaid(chosen(own), setting_of(own)))


def _options_at(plan: Plan, point: Point) -> list[str]:
    return plan.options.get(str(settings_at(plan, point)[1].threat.attack), [""])


def distinct(cells: Iterable[Cell]) -> list[Cell]:
    return list({cell.key: cell for cell in cells}.values())
