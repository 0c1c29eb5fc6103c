"""`cleanse`: any rule, followed by the auditor's look at the step and at the model."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from floa_app.cleansing.filtering import filtered
from floa_app.cleansing.search import CLASSES_AT_ONCE, Triggers, improve
from floa_app.cleansing.unlearning import unlearn
from strategies.audit.divergence import DivergedError
from strategies.audit.root import Root
from strategies.audit.subject import Subject
from strategies.protocol.packets import prefixed, under
from strategies.rules import CannotAggregateError, Context, Outcome, Rule, Verdict
from strategies.rules.base import CHANGES, decide
from strategies.rules.composition import Around
from strategies.rules.updates import Matrix

_LARGEST = (0.02, 0.15)
"""A patch and a shift. Larger ones may rightly change an input's class."""
_STEPS = 5
_BATCH = 8
_LEAST_CHANCE = 0.05
_RUINOUS = "together the updates would make the model's outputs infinite"


class Cleansed(Around):
    """It runs at the auditor, and takes the rule inside with it."""

    def __init__(self, rule: Rule) -> None:
        super().__init__(rule)
        self.needs_root = True
        self._triggers: Triggers | None = None

    @property
    def name(self) -> str:
        return f"{self.inner.name} with cleanse"

    def check_count(self, count: int) -> None:
        self.inner.check_count(count)

    def aggregate(self, updates: Tensor, context: Context) -> Outcome:
        assert isinstance(context.root, Root)
        try:
            verdict, step = decide(self.inner, Matrix(updates), context)
        except DivergedError:
            raise
        except CannotAggregateError as obstacle:  # the auditor is not at fault
            verdict, step = Verdict.of(updates.new_zeros(len(updates)), refusal=str(obstacle)), None
        step = verdict.combine(updates) if step is None else step
        if not step.any():
            return Outcome(step, verdict)
        subject = context.root.subject
        kept = filtered(step, subject)
        moved = subject.at(subject.model.weights + kept)
        unlearnt = self._unlearn(moved, context.generator).model.weights - moved.model.weights
        if not unlearnt.isfinite().all():  # the rule let in a step that ruins the model
            return Outcome(0 * updates[0], Verdict.of(0 * verdict.scores, refusal=_RUINOUS))
        parts = zip(CHANGES, (step, step - kept, unlearnt), strict=True)
        changes = {name: float(part.double().norm()) for name, part in parts}
        return Outcome(kept + unlearnt, replace(verdict, changes=changes))

    def _unlearn(self, subject: Subject, draws: torch.Generator) -> Subject:
        """The search goes on from the last round's triggers, so a few steps are enough."""
        if not subject.has_images_and_classes:
            return subject
        largest = torch.tensor(_LARGEST, device=subject.inputs.device)
        triggers = self._next_triggers(subject, largest, draws)
        with torch.no_grad():
            answers = subject.outputs(subject.inputs).softmax(dim=1)
        dangers = torch.zeros_like(triggers.size)
        for _ in range(_STEPS):
            success = improve(triggers, subject, _BATCH, largest, draws)
            danger = (success + _LEAST_CHANCE) * (largest[triggers.kind] / triggers.size) ** 2
            subject, dangers = unlearn(subject, answers, triggers, danger, draws), dangers + danger
        if subject.num_classes > CLASSES_AT_ONCE:  # the others make room for other classes
            by_class = dangers.view(CLASSES_AT_ONCE, -1).amax(dim=1)
            worst = triggers.target.view(CLASSES_AT_ONCE, -1)[
                by_class.topk(CLASSES_AT_ONCE // 2).indices, 0
            ]
            triggers = triggers[torch.isin(triggers.target, worst)]
        self._triggers = triggers
        return subject

    def _next_triggers(self, subject: Subject, sizes: Tensor, draws: torch.Generator) -> Triggers:
        kept = self._triggers or Triggers.blank(subject, [], sizes)
        known = set(kept.target.tolist())
        drawn = torch.randperm(subject.num_classes, generator=draws).tolist()
        new = [target for target in drawn if target not in known][: CLASSES_AT_ONCE - len(known)]
        return kept.followed_by(Triggers.blank(subject, new, sizes))

    def state_dict(self) -> dict[str, Tensor]:
        own = prefixed("cleanse", vars(self._triggers)) if self._triggers else {}
        return {**self.inner.state_dict(), **own}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        own = under("cleanse", state)
        self._triggers = Triggers(**own) if own else None
        self.inner.load_state_dict({k: v for k, v in state.items() if not k.startswith("cleanse/")})
