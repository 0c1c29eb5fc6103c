"""A sweep's [worst]: for each attack, a grid of its options."""

import itertools
import math
from collections.abc import Mapping

from floa_app.support.errors import InputError
from floa_app.sweeps.grid import Labels, Values, label_of, require_few

OPTIONS = "options"
"""The axis that the combinations make."""


def read_options(table: Mapping[str, object]) -> dict[str, list[str]]:
    """Each attack's combinations, as `attack-options` takes them."""
    return {attack: _combinations(attack, grid) for attack, grid in table.items()}


def _combinations(attack: str, grid: object) -> list[str]:
    if not isinstance(grid, dict):
        raise InputError(f"worst.{attack} must be a table of options, as in {{ scale = [1, 4] }}")
    axes = [
        [f"{name}={label_of(value)}" for value in (own if isinstance(own, list) else [own])]
        for name, own in grid.items()
    ]
    if empty := [name for name, axis in zip(grid, axes, strict=True) if not axis]:
        raise InputError(f"worst.{attack}.{empty[0]} is empty")
    require_few(math.prod(map(len, axes)))
    return [" ".join(pairs) for pairs in itertools.product(*axes)]


def setting_of(labels: Labels) -> Values:
    return {} if labels[OPTIONS] == label_of("") else {"attack-options": labels[OPTIONS]}
