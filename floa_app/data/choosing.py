"""What is chosen while own data is read, since it decides how examples become inputs."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

import safetensors

from floa_app.settings.model import Settings
from floa_app.settings.specs import DefenceSpec

DENSE_MODELS = ("mlp", "tabular", "linear")

_ROWS_FOR_A_NETWORK = 1500  # with fewer, a hidden layer learns the noise of classes and events
_ROWS_UNDER_NOISE = 10_000  # with fewer, it learns the noise of differential privacy


def may_choose(settings: Settings) -> bool:
    """Whether the model and the recipe may follow the data.

    A given detector of an MLP fits only that model, and the recipe that it was trained under.
    """
    if not settings.has_own_data or settings.training.task:
        return False
    return "detector" not in settings.given or "3.weight" not in detector_layers(settings.defence)


def chooses_recipe(settings: Settings) -> bool:
    """Whether the rates, the steps and the server's optimiser are ours to choose."""
    is_dense = settings.training.model in DENSE_MODELS
    return may_choose(settings) and is_dense and not settings.has_own_recipe


def table_model(
    settings: Settings, rows: int, needs_a_layer: Callable[[], bool]
) -> Literal["tabular", "linear"] | None:
    """The model for tables that was given or that suits the data, or None for another.

    `needs_a_layer` is asked only of a small table, and never under differential privacy, since no
    budget pays for looking.
    """
    if settings.training.task or settings.data.text_column:
        return None
    if "model" in settings.given or not may_choose(settings):
        given = settings.training.model
        return "tabular" if given == "tabular" else "linear" if given == "linear" else None
    is_wanted = "hidden-size" in settings.given
    if settings.defence.privacy_epsilon:
        return "tabular" if is_wanted or rows >= _ROWS_UNDER_NOISE else "linear"
    is_wanted |= settings.defence.private  # a linear model is too small to hide an update in
    return "tabular" if is_wanted or rows >= _ROWS_FOR_A_NETWORK or needs_a_layer() else "linear"


def detector_layers(spec: DefenceSpec) -> dict[str, list[int]]:
    """The shapes in the model of the saved detector, if there is one."""
    if not (path := spec.detector_file):
        return {}
    # The rule itself says what is wrong with a file that it cannot use.
    with (
        suppress(OSError, LookupError, ValueError, safetensors.SafetensorError),
        safetensors.safe_open(str(path), "pt") as file,
    ):
        return dict(json.loads((file.metadata() or {})["floa"])["layers"])
    return {}
