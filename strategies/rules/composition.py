"""A step and a rule as one rule, such as "nnm+median"."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from strategies.rules.base import Context, Outcome, Rule, Verdict, require
from strategies.rules.layout import Layout
from strategies.rules.numerics.arithmetic import ratio, weighted_sum
from strategies.rules.steps import Step


class Composed(Rule):
    """The rule judges the mixtures, and its verdict is traced back to the devices."""

    def __init__(self, step: Step, rule: Rule) -> None:
        require(
            step.keeps_devices or not rule.tracks_devices,
            f"{rule.name} follows each device, which {type(step).__name__} makes impossible",
        )
        self._step, self._rule = step, rule
        self.needs_root, self.trainer = rule.needs_root, rule.trainer
        self.tracks_devices, self.returns_step = rule.tracks_devices, rule.returns_step

    @property
    def name(self) -> str:
        return f"{type(self._step).__name__}+{self._rule.name}"

    def check_count(self, count: int) -> None:
        self._rule.check_count(self._step.count_after(count))

    def check_layout(self, layout: Layout) -> None:
        self._rule.check_layout(layout)

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        return self.aggregate(updates, context).verdict

    def aggregate(self, updates: Tensor, context: Context) -> Outcome:
        mixing = self._step.mixing(updates, context)
        mixed = torch.stack([weighted_sum(row, updates) for row in mixing])
        inner = self._rule(
            mixed, context if self._step.keeps_devices else replace(context, devices=())
        )
        weights = inner.verdict.weights.to(mixing) @ ratio(mixing, mixing.sum(dim=1, keepdim=True))
        pull = (inner.verdict.weights * inner.verdict.scales).to(mixing) @ mixing
        return Outcome(
            inner.step,
            Verdict.of(weights, ratio(pull, weights), "in no mixture that the rule kept"),
        )

    def state_dict(self) -> dict[str, Tensor]:
        return self._rule.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._rule.load_state_dict(state)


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
