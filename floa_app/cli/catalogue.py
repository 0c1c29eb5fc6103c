"""`floa list`: what can be named in the settings."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from attacks import ATTACKS
from floa_app.data.named import IMAGE_SETS
from floa_app.models import MODELS
from floa_app.settings.benchmarks import TABLE_BENCHMARKS
from floa_app.settings.checking import canonical_key
from floa_app.settings.options import parameters_of
from floa_app.settings.table import literal, settings_rows
from floa_app.support.errors import unknown
from floa_app.sweeps.plan import presets, read_plan
from floa_app.training.trainers import TRAINERS
from strategies.rules import RULES, STEPS
from strategies.server_optimizers import OPTIMIZERS

Rows = list[tuple[str, str, str]]


def options_of(factory: Callable[..., Any]) -> str:
    defaults = {name: parameter.default for name, parameter in parameters_of(factory).items()}
    typed = {n: d for n, d in defaults.items() if isinstance(d, bool | int | float | str)}
    return " ".join(f"{canonical_key(name)}={literal(default)}" for name, default in typed.items())


def _described(table: Mapping[str, Callable[..., Any]]) -> Rows:
    return [
        (
            name,
            options_of(factory),
            (inspect.getdoc(factory) or "").split("\n\n")[0].replace("\n", " "),
        )
        for name, factory in table.items()
    ]


def _datasets() -> Rows:
    images = [
        (name, "", f"From data-dir, or the hub's {s.hub_id}.") for name, s in IMAGE_SETS.items()
    ]
    tables = [(name, "", "UCI's table, from data-dir.") for name in TABLE_BENCHMARKS]
    return [("digits", "", "1,797 images of 8×8 pixels, built in."), *images, *tables]


def _presets() -> Rows:
    return [(name, "", read_plan(path).title) for name, path in presets().items()]


_TOPICS: dict[str, Callable[[], Rows]] = {
    "strategies": lambda: _described(RULES),
    "steps": lambda: _described(STEPS),
    "attacks": lambda: _described(ATTACKS),
    "trainers": lambda: _described(TRAINERS),
    "server-optimizers": lambda: _described(OPTIMIZERS),
    "models": lambda: _described(MODELS),
    "datasets": _datasets,
    "presets": _presets,
    "settings": settings_rows,
}


def show(topic: str) -> None:
    if topic and topic not in _TOPICS:
        raise unknown("topic", topic, _TOPICS)
    console = Console()
    for name in [topic] if topic else _TOPICS:
        table = Table(box=None, pad_edge=False)
        table.add_column(name.capitalize(), no_wrap=True, style="bold")
        table.add_column("Defaults", overflow="fold", max_width=28)
        table.add_column("")
        for row in _TOPICS[name]():
            table.add_row(*map(Text, row))
        console.print(table, "")
