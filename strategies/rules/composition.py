"""Rules made of other rules, such as "nnm+median"."""

import inspect
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from strategies.rules.base import Context, Decision, Rule, Verdict, decide, require
from strategies.rules.layout import Layout
from strategies.rules.numerics.arithmetic import ratio, weighted_sum
from strategies.rules.steps import Step
from strategies.rules.updates import CannotAggregateError, Matrix, Updates


class Around(Rule):
    """A rule that wraps another. It needs what the rule inside does, and has its memory."""

    def __init__(self, rule: Rule) -> None:
        self.inner, self.declared = rule, replace(rule.needs, tensor=False, scores_are_final=True)
        self.needs_root, self.trainer = rule.needs_root, rule.trainer
        self.tracks_devices = rule.tracks_devices

    def check_layout(self, layout: Layout) -> None:
        self.inner.check_layout(layout)

    def state_dict(self) -> dict[str, Tensor]:
        return self.inner.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.inner.load_state_dict(state)


class FollowingCount(Around):
    """A rule whose f is chosen anew for the number of updates that a round has admitted.

    Args:
        make: Makes the rule, from `f=`.
        wanted: The f for so many updates. It is lowered until the rule can bear it.
        count: The number of updates to start with.
    """

    def __init__(self, make: Callable[..., Rule], wanted: Callable[[int], int], count: int) -> None:
        self._make, self._wanted = make, wanted
        self._f = self._f_for(count)
        super().__init__(make(f=self._f))

    def _f_for(self, count: int) -> int:
        def is_too_large(f: int) -> bool:
            with suppress(CannotAggregateError):
                self._make(f=f).check_count(count)
                return False
            return True

        if is_too_large(f := self._wanted(count)):
            f = bisect_left(range(1, f), True, key=is_too_large)
            self._make(f=f).check_count(count)
        return f

    @property
    def name(self) -> str:
        return self.inner.name

    def check_count(self, count: int) -> None:
        if (f := self._f_for(count)) != self._f:
            memory = self.inner.state_dict()
            self.inner, self._f = self._make(f=f), f
            self.inner.load_state_dict(memory)

    def weigh(self, updates: Updates, context: Context) -> Decision:
        self.check_count(len(updates))
        return decide(self.inner, updates, context)

    def directions(self, context: Context) -> Tensor:
        return self.inner.directions(context)


class Composed(Around):
    """A step, then a rule. The rule judges the mixtures, and its verdict is traced back to devices.

    Its reasons and findings stay only where the step rescales each update alone, since a mixture
    says too little about any one of its devices. For the same reason only then do sizes count.
    """

    def __init__(self, step: Step, rule: Rule) -> None:
        require(
            step.keeps_devices or not rule.tracks_devices,
            f"{rule.name} follows each device, which {type(step).__name__} makes impossible",
        )
        super().__init__(rule)
        self.step = step
        self.declared = replace(self.declared, reads_in_parts=False, runs_privately=False)

    @property
    def name(self) -> str:
        return f"{type(self.step).__name__}+{self.inner.name}"

    def check_count(self, count: int) -> None:
        self.inner.check_count(self.step.count_after(count))

    def weigh(self, updates: Updates, context: Context) -> Decision:
        mixing = self.step.mixing(matrix := updates.matrix(), context)
        mixed = Matrix(torch.stack([weighted_sum(row, matrix) for row in mixing]))
        if self.step.mixes or not self.step.keeps_devices:
            context = replace(context, sizes=None)
        inner, step = decide(
            self.inner, mixed, context if self.step.keeps_devices else replace(context, devices=())
        )
        weights = inner.weights.to(mixing) @ ratio(mixing, mixing.sum(dim=1, keepdim=True))
        pull = (inner.weights * inner.scales).to(mixing) @ mixing
        traced = Verdict.of(weights, ratio(pull, weights), "in no mixture that the rule kept")
        if self.step.mixes:
            return traced, step
        reasons = [own or other for own, other in zip(inner.reasons, traced.reasons, strict=True)]
        return replace(traced, reasons=reasons, findings=inner.findings), step


def chain(steps: Sequence[Callable[..., Step]], rule: Callable[..., Rule]) -> Callable[..., Rule]:
    """A factory that takes all the parts' options, and gives each part those that it names."""
    if not steps:
        return rule
    named = {part: inspect.signature(part).parameters for part in (*steps, rule)}

    def build(**options: Any) -> Rule:
        signature.bind(**options)

        def make(part: Callable[..., Any]) -> Any:
            return part(**{name: value for name, value in options.items() if name in named[part]})

        made: Rule = make(rule)
        for step in reversed(steps):
            made = Composed(make(step), made)
        return made

    merged = {
        name: parameter.replace(kind=parameter.KEYWORD_ONLY)
        for parameters in named.values()
        for name, parameter in parameters.items()
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }
    signature = vars(build)["__signature__"] = inspect.Signature(list(merged.values()))
    return build


def options_of(rule: Rule) -> str:
    """The constructor's arguments that the rule keeps under their names, as `key=value` pairs."""
    parts: list[object] = []
    while isinstance(rule, Around):
        parts += [rule.step] if isinstance(rule, Composed) else []
        rule = rule.inner
    options = {
        name.replace("_", "-"): value
        for part in (*parts, rule)
        for name in inspect.signature(type(part)).parameters
        if isinstance(value := vars(part).get(name), int | float | str)
    }
    # 1 and 1.0 are the same option.
    return " ".join(f"{k}={v:.15g}" if type(v) is float else f"{k}={v}" for k, v in options.items())
