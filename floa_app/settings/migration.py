"""The migration of stored settings from format version 1."""

from collections.abc import Mapping
from typing import Any

_AS_IT_WAS: dict[str, Any] = {"weighting": "equal", "root-start": 0} | dict.fromkeys(
    ("standardise", "keep-best", "calibrate", "adapt", "survey"), False
)


def from_version_1(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values that give the same run today.

    Version 1 stored `table-version`, whose place a run's `schema.json` has taken. It also stored
    an `alpha` of 1 where `fedspeed` ran with 10. The settings that came later take the values
    that do what it did.
    """
    kept = _AS_IT_WAS | {key: value for key, value in values.items() if key != "table-version"}
    if kept.get("trainer") == "fedspeed" and kept.get("alpha") == 1:
        kept["alpha"] = 10.0
    return kept
