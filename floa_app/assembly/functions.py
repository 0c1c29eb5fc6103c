"""A plain function as a rule or as an attack.

Its first parameter takes the updates. Those that are named here get what they name, and the
others are its options.
"""

import inspect
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

import attacks
from floa_app.settings.options import parameters_of
from strategies.rules import Context, Outcome, Rule, Verdict

Function = Callable[..., Any]

_FIRST_NAMES = {
    "strategy": ("updates",),
    "attack": ("update", "own", "honest", "inputs", "targets"),
}
_OFFERED = ("f", "kappa", "detector")


def is_plain(kind: str, found: Any, by_name: bool = False) -> bool:
    """Whether it is no factory. One that is found `by_name` says so by its first parameter."""
    if kind not in _FIRST_NAMES or inspect.isclass(found) or not callable(found):
        return False
    first = next(iter(_parameters(found).values()), None)
    if first is None or first.default is not first.empty:
        return False
    is_option = first.annotation in (int, float, str, bool) or first.name in _OFFERED
    return not is_option and (not by_name or first.name in _FIRST_NAMES[kind])


def as_factory(kind: str, function: Function) -> Function:
    """It takes the function's options."""
    first, *others = names = list(_parameters(function))
    form: type[_Plain]
    if kind == "strategy":
        form = _PlainRule
    elif "honest" in names:
        form = _Colluding
    else:
        form = _Poisoning if {"inputs", "targets"} & {*names} else _Corrupting
    takes = [first if first in form.offers else form.offers[0]]
    takes += [name for name in others if name in form.offers]

    def make(**options: Any) -> Any:
        return form(function, takes, options)

    vars(make)["__signature__"] = inspect.Signature(
        [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for name, parameter in _parameters(function).items()
            if name != first and name not in form.offers
        ]
    )
    return make


def _parameters(function: Function) -> dict[str, inspect.Parameter]:
    """One that is compiled, or takes `*args`, may not say which it has."""
    with suppress(ValueError):
        kinds = [own.kind for own in inspect.signature(function).parameters.values()]
        if kinds[:1] != [inspect.Parameter.VAR_POSITIONAL]:
            return parameters_of(function)
    return {"first": inspect.Parameter("first", inspect.Parameter.POSITIONAL_ONLY)}


class _Plain:
    offers: tuple[str, ...]
    """What the function may ask for. A first parameter of another name gets the first."""

    def __init__(self, function: Function, takes: list[str], options: dict[str, Any]) -> None:
        self._function, self._takes, self._options = function, takes, options

    @property
    def name(self) -> str:
        return str(getattr(self._function, "__name__", type(self._function).__name__))

    def _call(self, *offered: Any) -> Any:
        values, (first, *others) = dict(zip(self.offers, offered, strict=True)), self._takes
        return self._function(values[first], **{n: values[n] for n in others}, **self._options)

    def _tensor(self, found: Any, like: Tensor, shapes: Collection[Any], wanted: str) -> Tensor:
        is_array = isinstance(found, Tensor | np.ndarray)
        if not is_array or found.shape not in shapes:
            what = f"shape {tuple(found.shape)}" if is_array else f"a {type(found).__name__}"
            raise TypeError(f"{self.name} must return {wanted}, and returned {what}")
        return torch.as_tensor(found).to(like)


class _PlainRule(_Plain, Rule):
    offers = ("updates", "context", "root")

    def __init__(self, function: Function, takes: list[str], options: dict[str, Any]) -> None:
        super().__init__(function, takes, options)
        self.needs_root = "root" in takes

    def aggregate(self, updates: Tensor, context: Context) -> Outcome:
        found = self._call(updates, context, context.root)
        if isinstance(found, Outcome):
            return found
        if isinstance(found, Verdict):
            found.check(len(updates))
            return Outcome(found.combine(updates), found)
        wanted = f"the step, of shape ({updates.shape[1]},), or Verdict.of(scores)"
        step = self._tensor(found, updates, [updates.shape[1:]], wanted)
        return Outcome(step, Verdict.of(updates.new_ones(len(updates))))


class _Corrupting(_Plain, attacks.Attack):
    offers = ("update", "context")

    def corrupt(self, update: Tensor, context: attacks.Context) -> Tensor:
        wanted = f"an update of shape {tuple(update.shape)}"
        return self._tensor(self._call(update, context), update, [update.shape], wanted)


class _Colluding(_Plain, attacks.Attack):
    offers = ("own", "honest", "context")

    def collude(self, own: Tensor, honest: Tensor, context: attacks.Context) -> Tensor:
        wanted = f"one update of shape ({own.shape[1]},), or one for each attacker"
        found = self._call(own, honest, context)
        return self._tensor(found, own, [own.shape, own.shape[1:]], wanted)


class _Poisoning(_Plain, attacks.Attack):
    offers = ("inputs", "targets", "context")

    def poison(
        self, inputs: Tensor, targets: Tensor, context: attacks.Context
    ) -> tuple[Tensor, Tensor]:
        found, wanted = self._call(inputs, targets, context), "inputs and targets in their shapes"
        pair = found if isinstance(found, tuple | list) and len(found) == 2 else (None, None)
        return (
            self._tensor(pair[0], inputs, [inputs.shape], wanted),
            self._tensor(pair[1], targets, [targets.shape], wanted),
        )
