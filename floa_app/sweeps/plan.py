"""A sweep file, read and checked for its form. docs/sweeps.md describes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict

from floa_app.settings.checking import canonical_key, validate_as
from floa_app.settings.fields import Trait
from floa_app.settings.model import Settings, keys_of
from floa_app.settings.reading import parse_assignments, read_toml, with_canonical_keys
from floa_app.support.errors import InputError, blame, unknown
from floa_app.sweeps.attack_options import OPTIONS, read_options
from floa_app.sweeps.grid import SETTING_NAMES, Grid, Values, narrowed, read_grid

PRESETS = Path(__file__).parent / "presets"
STUDIES = ("run", "bound", "importance")

_Names = Annotated[
    list[str],
    BeforeValidator(lambda v: [canonical_key(str(n)) for n in (v if isinstance(v, list) else [v])]),
]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", alias_generator=canonical_key, frozen=True)


class ReportLayout(_Section):
    """[report]"""

    rows: _Names = []
    columns: _Names = []
    measure: str = ""
    worst: _Names = []
    """Axes of which a table shows only the worst case."""


class Paper(_Section):
    """[paper]. `figures` runs through the grid's `axes`, the last one fastest."""

    source: str
    claim: str = ""
    differs: list[str] = []
    axes: _Names = []
    figures: list[float] = []
    same: dict[str, str] = {}
    """Labels that are another reading of one in the paper, and share its figures."""


class _TuneSection(_Section):
    each: str = ""
    validation_fraction: float = 0.1
    on: dict[str, Any] = {}
    candidates: dict[str, Any] = {}
    also: dict[str, Any] = {}


@dataclass(frozen=True)
class Tuning:
    each: str
    """The axis whose labels get a choice each. Without one, there is one choice for all."""
    validation_fraction: float
    on: Grid
    candidates: Grid
    also: Mapping[str, Grid]


@dataclass(frozen=True)
class Plan:
    name: str
    title: str
    study: str
    settings: Values
    grid: Grid
    layout: ReportLayout
    tuning: Tuning | None = None
    paper: Paper | None = None
    overrides: Values = field(default_factory=dict)
    """From the command line. They win over variants too."""
    options: Mapping[str, list[str]] = field(default_factory=dict)
    """[worst]: for an attack, each combination of options to try."""


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(PRESETS.glob("*.toml"))}


def locate(name: str) -> Path:
    if Path(name).exists() or Path(name).suffix or len(Path(name).parts) > 1:
        return Path(name)
    if name not in presets():
        raise unknown("preset", name, presets())
    return presets()[name]


def read_plan(path: Path, small: bool = False) -> Plan:
    content = read_toml(path)
    with blame(str(path)):
        content = with_canonical_keys(content.items())
        reduced = with_canonical_keys(_table(content, "small").items())
        if small and not reduced:
            raise InputError("it has no [small] table")
        grid = read_grid(content.pop("grid", {}), "grid")
        if empty := [name for name, axis in grid.items() if not axis]:
            raise InputError(f"grid.{empty[0]} is empty")
        if small:
            grid |= read_grid(reduced.pop("grid", {}), "small.grid")
        tune, layout, paper = (_table(content, name) for name in ("tune", "report", "paper"))
        options = read_options(_table(content, "worst"))
        title, study = str(content.pop("title", path.stem)), str(content.pop("study", "run"))
        if study not in STUDIES:
            raise unknown("study", study, STUDIES)
        plan = Plan(
            name=f"{path.stem}-small" if small else path.stem,
            title=title,
            study=study,
            settings=_settings(content, path) | (_settings(reduced, path) if small else {}),
            grid={name: axis for name, axis in grid.items() if axis},
            layout=_section(ReportLayout, layout, "report"),
            tuning=_tuning(tune, grid) if tune else None,
            paper=_section(Paper, paper, "paper") if paper else None,
            options=options,
        )
        _check(plan, grid)
    return plan


def with_arguments(plan: Plan, arguments: Sequence[str]) -> Plan:
    grid, overrides = plan.grid, {}
    for key, text in parse_assignments(arguments).items():
        if key in grid:
            grid = narrowed(grid, key, text)
        else:
            overrides[key] = text
    return replace(plan, grid=grid, overrides=overrides)


def _table(content: Values, name: str) -> Values:
    table = content.pop(name, {})
    if not isinstance(table, dict):
        raise InputError(f"{name} must be a table, as in [{name}]")
    return table


def _section(model: Any, table: Values, name: str) -> Any:
    return validate_as(model, with_canonical_keys(table.items()), f"key of [{name}]")


def _settings(content: Values, path: Path) -> Values:
    """The plain keys, over those of the file that `base` names."""
    base = read_toml(path.parent / str(content.pop("base"))) if "base" in content else {}
    values = with_canonical_keys(base.items()) | content
    for key, value in values.items():
        if isinstance(value, dict):
            raise unknown("table", key, ["grid", "tune", "report", "worst", "paper", "small"])
        if key not in SETTING_NAMES:
            raise unknown("setting", key, [*SETTING_NAMES, "base", "title", "study"])
        if isinstance(value, list) and key not in keys_of(Trait.LIST):
            raise InputError(f"{key} is a list: put it below [grid]")
    return values


def _tuning(table: Values, grid: Grid) -> Tuning:
    section = _section(_TuneSection, table, "tune")
    each = canonical_key(section.each)
    if each and each not in grid:
        raise unknown("axis in tune.each", each, grid)
    if strangers := [label for label in section.also if label not in grid.get(each, {})]:
        raise unknown("label in tune.also", strangers[0], grid.get(each, {}))
    if not 0 < section.validation_fraction < 1:
        raise InputError("tune.validation-fraction must be between 0 and 1")
    if not section.candidates and not section.also:
        raise InputError("[tune] needs [tune.candidates], the settings to choose from")
    on = read_grid(section.on, "tune.on")
    candidates = read_grid(section.candidates, "tune.candidates")
    also = {label: read_grid(own, f"tune.also.{label}") for label, own in section.also.items()}
    if each in on:
        raise InputError(f"tune.on cannot replace {each}, which tune.each names")
    for own in (on, candidates, *also.values()):
        if empty := [name for name, axis in own.items() if not axis]:
            raise InputError(f"{empty[0]} in [tune] is empty")
    return Tuning(each, section.validation_fraction, on, candidates, also)


def _check(plan: Plan, axes: Grid) -> None:
    placed = [*plan.layout.rows, *plan.layout.columns, *plan.layout.worst]
    for name in placed:
        if name not in axes:
            raise unknown("axis in [report]", name, axes)
    if len(set(placed)) < len(placed):
        raise InputError("[report] names an axis twice")
    if plan.options and OPTIONS in axes:
        raise InputError(f"[worst] makes an axis named {OPTIONS}; give the grid's another name")
    attacks = {own.get("attack") for axis in axes.values() for own in axis.values()}
    attacks.add(plan.settings.get("attack", Settings().threat.attack))
    if strangers := sorted(plan.options.keys() - attacks):
        raise unknown("attack in [worst]", strangers[0], [str(name) for name in attacks if name])
    if plan.tuning and plan.study != "run":
        raise InputError(f"a {plan.study} study has no validation score to tune on")
