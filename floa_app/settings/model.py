"""A run's settings, and the one step from their flat names to the specs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from floa_app.settings.checking import canonical_key, validate_as
from floa_app.settings.fields import Scalar, Trait
from floa_app.settings.given import Given
from floa_app.settings.specs import (
    AT_THE_SITES,
    DataSpec,
    DefenceSpec,
    RunSpec,
    ThreatSpec,
    TrainingSpec,
)

FOLLOWING_THE_DATA = ("attack", "strategy", "fraction-train", "weighting")
"""Settings whose default depends on the data. Their fields have a benchmark's."""
CHOSEN_FROM_THE_DATA = (
    *("model", "hidden-size", "standardise", "num-server-rounds", "local-steps", "batch-size"),
    *("server-optimizer", "server-optimizer-options", "root", "root-size"),
    *("validation-fraction", "keep-best", "calibrate", "adapt"),
    *("strategy-options", "privacy-clip", "root-start"),
)
"""Likewise, but on own data these are chosen only once it has been read."""
# Since `flwr run` sends a value for every setting.
_MAY_BE_EMPTY = (*FOLLOWING_THE_DATA, *CHOSEN_FROM_THE_DATA, "alpha", "survey")
_NAMING_DATA = frozenset({"dataset", "sites", "task"})
_TESTED_AT_A_SITE = 0.2
_OF_A_RECIPE = frozenset(
    {"learning-rate", "local-steps", "local-epochs", "batch-size", "trainer", "trainer-options"}
    | {"server-learning-rate", "server-optimizer", "server-optimizer-options"}
)


class _Flat(RunSpec, ThreatSpec, DefenceSpec, TrainingSpec, DataSpec):
    """All settings side by side, as they are typed."""


FIELDS = {str(own.alias): own for own in _Flat.model_fields.values()}
_UNSET: dict[str, Any] = {
    key: own.json_schema_extra["unset"]
    for key, own in FIELDS.items()
    if isinstance(own.json_schema_extra, dict)
}


@dataclass(frozen=True)
class Settings:
    """The five specs. `Settings()` has a benchmark's defaults, and `validate` reads a user's."""

    data: DataSpec = field(default_factory=DataSpec)
    training: TrainingSpec = field(default_factory=TrainingSpec)
    defence: DefenceSpec = field(default_factory=DefenceSpec)
    threat: ThreatSpec = field(default_factory=ThreatSpec)
    run: RunSpec = field(default_factory=RunSpec)
    given: frozenset[str] = field(default=frozenset(), compare=False)
    """The flat names of those that were given, and not left to their defaults."""

    @property
    def has_own_data(self) -> bool:
        """Whether the run trains on anything but a benchmark that `floa list` names."""
        return bool(self.training.task) or not self.data.benchmark

    @property
    def is_confidential(self) -> bool:
        """Whether any of the run's data is the user's own, and so what it stores is private."""
        return self.has_own_data or bool(self.data.test_dataset or self.data.root_dataset)

    @property
    def has_own_recipe(self) -> bool:
        """Whether the user gave a rate, steps, a batch size, a trainer or a server optimiser."""
        return bool(self.given & _OF_A_RECIPE)

    def values(self) -> dict[str, Any]:
        """Every setting by its flat name, as the specs hold it."""
        specs = self.data, self.training, self.defence, self.threat, self.run
        return {canonical_key(name): value for spec in specs for name, value in spec}

    def as_config(self, keys: Collection[str] = FIELDS) -> dict[str, Scalar]:
        """These settings, or all, as a file or Flower's run config holds them."""
        return {key: _flat(key, value) for key, value in self.values().items() if key in keys}

    def unusual(self) -> dict[str, Scalar]:
        """Those of `as_config` that differ from a benchmark's defaults."""
        return {key: value for key, value in self.as_config().items() if value != _USUAL[key]}

    def changed(self, /, **values: Any) -> "Settings":
        """A copy in which these settings are given, and checked. The others stay as they are."""
        flat = {canonical_key(key): value for key, value in values.items()}
        flat = {key: None if _is_unset(key, own) else own for key, own in flat.items()}
        checked = validate_as(_Flat, flat, "setting")
        changes = {name: getattr(checked, name) for name in checked.model_fields_set}
        changes = {n: None if _is_unset(canonical_key(n), v) else v for n, v in changes.items()}
        specs = {
            section: spec.model_copy(update={n: v for n, v in changes.items() if hasattr(spec, n)})
            for section, spec in vars(self).items()
            if section != "given"
        }
        return Settings(**specs, given=self.given.union(flat))

    def with_defaults(self, defaults: Mapping[str, Scalar]) -> "Settings":
        """A copy with these values for the settings that were not given, as their defaults."""
        unset = {key: value for key, value in defaults.items() if key not in self.given}
        return replace(self.changed(**unset), given=self.given)


def _is_unset(key: str, value: object) -> bool:
    return key in _UNSET and not isinstance(value, bool) and value == _UNSET[key]


def _flat(key: str, value: Any) -> Scalar:
    if isinstance(value, Given):
        return value.flat
    return _UNSET[key] if value is None else str(value) if isinstance(value, Path) else value


_USUAL = Settings().as_config()


def keys_of(trait: Trait) -> set[str]:
    """The flat names of the settings that have the trait."""
    return {
        key
        for key, about in FIELDS.items()
        if any(isinstance(own, Trait) and trait in own for own in about.metadata)
    }


def validate(values: Mapping[str, Any], deployed: bool = False) -> Settings:
    """Checked settings, in which those that are unset have the defaults that suit the data.

    `deployed` says that the devices are real sites, whatever the data set looks like.
    """
    given = {k: v for k, v in values.items() if k not in _MAY_BE_EMPTY or str(v).strip()}
    if deployed and given.keys() & {"label", "text-column"} and not given.keys() & _NAMING_DATA:
        given["dataset"] = AT_THE_SITES
    if not (settings := Settings().changed(**given)).has_own_data:
        return settings
    defaults: dict[str, Scalar] = {"strategy": "fl-oa-cone"}
    if not any(key.startswith("attack") for key in given):
        defaults["attack"] = "none"
    if settings.data.has_sites or deployed:
        defaults |= {"fraction-train": 1, "weighting": "rows", "survey": True}
    if deployed:
        defaults |= {"private": True, "site-test-fraction": _TESTED_AT_A_SITE}
    return settings.with_defaults(defaults)


def flower_defaults() -> dict[str, Scalar]:
    """What `pyproject.toml` lists, and `flwr run` sends for a setting that was not given."""
    return _USUAL | dict.fromkeys(_MAY_BE_EMPTY, "") | {"engine": "flower"}


def from_run_config(config: Mapping[str, Scalar], overridden: Collection[str]) -> Settings:
    """Settings from Flower. One counts as given if it was overridden or its default was edited."""
    usual = flower_defaults()
    given = {k: v for k, v in config.items() if k in overridden or v != usual.get(k)}
    return validate({"engine": usual["engine"]} | given)
