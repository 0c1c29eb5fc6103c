"""The model and the recipe for own data. docs/recipe.md gives the reasons for each.

They follow from counts that a deployment knows too: training rows, inputs and classes.
"""

import math

import safetensors

from floa_app.assembly.hiding import Hiding
from floa_app.assembly.plugins import find
from floa_app.data.choosing import chooses_recipe, may_choose
from floa_app.data.examples import Data
from floa_app.data.standardising import KIND
from floa_app.data.stored import model_file_in
from floa_app.settings.fields import Scalar
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError
from floa_app.training.budget import coarse_count
from strategies.rules import RULES
from strategies.rules.cone import ConeAudit

Choices = dict[str, Scalar]

_BATCH = 512
_ROUNDS = {"linear": 60, "tabular": 150, "mlp": 150}
_LARGEST_RATES = {"linear": 0.1, "tabular": 0.01, "mlp": 0.03}
_RATES = {"linear": 0.6, "tabular": 0.25, "mlp": 0.1}  # over the root of the number of inputs
_PENALTIES = {"linear": 10.0, "tabular": 10.0, "mlp": 1.0}  # on half the squared weights, in rows
_IN_A_REGRESSION = 0.3  # times that, since a number says more than a class
_QUICK_BETA = 0.9
_SMALL_TABLE, _SMALL_LAYER, _LARGEST_LAYER = 300, 16, 2048
_MANY_INPUTS = 256
_START = 30
_VALIDATION, _FEWEST_TO_VALIDATE = 0.1, 100
_BORROWED, _BORROWED_A_CLASS = 200, 8


def choices_for(settings: Settings, data: Data) -> Choices:
    """What `Settings.with_defaults` should take, once the data has been read."""
    if not settings.has_own_data:
        return _under_noise(settings, data)
    rows, is_noisy = len(data.train.targets) - data.root_examples, settings.defence.privacy_epsilon
    rows = coarse_count(rows) if is_noisy else rows
    is_guarded = settings.defence.private and not is_noisy
    chosen = _model(settings, data, rows) if may_choose(settings) else {}
    if chooses_recipe(settings := settings.with_defaults(chosen)):
        rounds = _ROUNDS[str(settings.training.model)]
        if is_guarded:
            chosen["strategy-options"] = Hiding(settings, data).options(rounds)
            rounds = Hiding(settings := settings.with_defaults(chosen), data).rounds(rounds)
        chosen |= _recipe(settings, data, rows, rounds)
    else:
        chosen |= _under_noise(settings, data)
    if is_guarded and may_choose(settings):
        chosen |= _large_enough(settings.with_defaults(chosen), data)
    if is_noisy:  # no budget would pay for borrowed rows, or for validation
        return chosen
    return chosen | _root(settings, data, rows) | _validation(settings, data, rows)


def require_validation(settings: Settings) -> None:
    """Refuse the settings that need validation rows or sites, where there are none."""
    spec = settings.training
    wanted = {"keep-best": spec.keep_best, "calibrate": spec.calibrate, "adapt": spec.adapt}
    for key in filter(wanted.get, wanted):
        if settings.defence.privacy_epsilon:
            raise InputError(f"{key} would use the devices' rows outside privacy-epsilon")
        if not settings.data.validation_fraction:
            raise InputError(f"{key} needs validation rows; set validation-fraction, such as 0.1")
    if spec.adapt and not settings.data.has_sites:
        raise InputError("adapt needs sites or site-column")


def _model(settings: Settings, data: Data, rows: int) -> Choices:
    chosen: Choices = {"standardise": data.preprocessing.get("kind") == KIND}
    if model := data.preprocessing.get("made_for"):
        chosen["model"] = model
    if model == "tabular" and (path := settings.training.initial_model):
        with safetensors.safe_open(model_file_in(path), "pt") as file:
            chosen["hidden-size"] = file.get_slice("hidden.bias").get_shape()[0]
    elif model == "tabular" and rows < _SMALL_TABLE and not settings.defence.private:
        chosen["hidden-size"] = _SMALL_LAYER
    return chosen


def _under_noise(settings: Settings, data: Data) -> Choices:
    """Under plain SGD the clip also sets the pace, and an MLP's gradients grow with its inputs.

    What the root data can teach is free, so the auditor trains first.
    """
    spec = settings.training
    if not settings.defence.privacy_epsilon or spec.task or spec.model != "mlp":
        return {}
    inputs = math.prod(data.description()["input-shape"])
    starts = getattr(_rule(settings), "needs_root", False) and not spec.initial_model
    return {
        "privacy-clip": 3.0 if inputs >= _MANY_INPUTS else 2.0,
        "root-start": _START if starts else 0,
    }


def _rule(settings: Settings) -> object:
    return find("strategy", settings.defence.steps_and_rule[-1], RULES)


def _large_enough(settings: Settings, data: Data) -> Choices:
    spec = settings.training
    if spec.model not in ("tabular", "mlp") or spec.initial_model:
        return {}
    needed = Hiding(settings, data).hidden_size(settings.run.num_server_rounds)
    return {"hidden-size": max(spec.hidden_size, min(needed, _LARGEST_LAYER))}


def _recipe(settings: Settings, data: Data, rows: int, rounds: int) -> Choices:
    """One step on a large batch is a gradient: it cannot diverge, or drift to one site's data."""
    model, inputs = str(settings.training.model), math.prod(data.description()["input-shape"])
    rate = min(_LARGEST_RATES[model], _RATES[model] / math.sqrt(inputs))
    penalty = _PENALTIES[model] * (1 if data.classes or data.objective else _IN_A_REGRESSION)
    decay = settings.training.learning_rate * penalty / rows
    options = f"eta={rate:.2g} rounds={rounds} decay={decay:.2g} rows={rows}"
    if rounds < _ROUNDS[model] and not data.classes:  # a regression is still far from its end
        options += f" beta2={_QUICK_BETA}"
    return {
        "num-server-rounds": rounds,
        "local-steps": 1,
        "batch-size": _BATCH,
        "server-optimizer": "annealed-adam",
        "server-optimizer-options": options,
    }


def _root(settings: Settings, data: Data, rows: int) -> Choices:
    """Rules that train on all of the root at once need it to have the data's own class shares."""
    rule = _rule(settings)
    by_class = isinstance(rule, type) and issubclass(rule, ConeAudit)
    suits = by_class or (isinstance(rule, type) and not getattr(rule, "needs_root", False))
    if not (data.sites and suits) or data.root_examples or "root" in settings.given:
        return {}
    size = min(max(_BORROWED, _BORROWED_A_CLASS * len(data.classes)), rows // 2)
    return {"root": "borrowed", "root-size": max(1, size // settings.defence.num_auditors)}


def _validation(settings: Settings, data: Data, rows: int) -> Choices:
    uses: Choices = {
        "keep-best": True,
        "calibrate": bool(data.classes),
        "adapt": bool(data.sites),
    }
    wanted = {key: own for key, own in settings.with_defaults(uses).as_config(uses).items() if own}
    if "validation-fraction" in settings.given:
        return uses if settings.data.validation_fraction else {}
    examples = rows if data.row_groups is None else len(set(data.row_groups.tolist()))
    spare = examples - (len(data.sites.devices) if data.sites else settings.run.num_devices)
    spare -= 0 if data.sites or data.root_examples else settings.data.root_size * examples // rows
    if wanted and (spare >= _FEWEST_TO_VALIDATE or wanted.keys() & settings.given):
        return uses | {"validation-fraction": _VALIDATION}
    return {}
