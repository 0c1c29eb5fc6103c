"""What attackers who know the defence have: the rule, and their own data in the root's place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from attacks.base import Trial
from floa_app.parties.experiment import Experiment
from floa_app.parties.root_backend import LearnerBackend
from floa_app.training.state import StateStore
from strategies.audit.root import Root
from strategies.protocol.global_model import GlobalModel
from strategies.rules import CannotAggregateError, Context
from strategies.rules.base import decide
from strategies.rules.cone.projection import as_masked
from strategies.rules.sizes import Sizes
from strategies.rules.updates import Matrix
from strategies.seeding import derive_seed, generator

_FEWEST_EXAMPLES, _GROUPS = 100, 20


@dataclass
class SimulatedInsider:
    """The `attacks.base.Insider` of one round, whose `members` know all its `updates`."""

    experiment: Experiment
    store: StateStore
    round: int
    model: GlobalModel
    updates: Mapping[int, Tensor]
    members: Sequence[int]

    @cached_property
    def _root(self) -> Root:
        """As many examples as the root has, drawn from the devices' data, which excludes it."""
        experiment, split = self.experiment, self.experiment.split
        rng = np.random.default_rng(derive_seed(experiment.seed, "insider"))
        rows = rng.permutation(np.concatenate(split.devices))[
            : max(len(split.root), _FEWEST_EXAMPLES)
        ]
        backend = LearnerBackend(experiment.learner, rows, experiment.words, self.store, "insider")
        return Root(self.model, self.round, {}, experiment.seed, "insider", backend)

    def update(self) -> Tensor:
        return self._root.update()

    def wrong_update(self) -> Tensor:
        backend = self._root.backend
        top, rows = max(0, backend.num_classes - 1), np.arange(len(backend.labels))
        return self._root.train_on([(rows, lambda x, y: (x, top - y))])["updates"][0]

    def class_update(self, label: int) -> Tensor:
        labels = self._root.backend.labels
        nearest = labels[np.abs(labels - label).argmin()]
        return self._root.train_on([(np.flatnonzero(labels == nearest), None)])["updates"][0]

    def references(self) -> Tensor:
        return self._root.references(_GROUPS).updates

    def slope(self, step: Tensor) -> Tensor:
        with torch.enable_grad():
            weights = (self.model.weights + step).detach().requires_grad_()
            return torch.autograd.grad(self._root.loss(weights), weights)[0]

    def rehearse(self, crafted: Tensor, memory: Mapping[str, Tensor]) -> Trial:
        experiment, model = self.experiment, self.model
        updates = {**self.updates, **dict(zip(self.members, crafted, strict=True))}
        rule, rows = experiment.make_rule(), torch.stack(list(updates.values()))
        rule.load_state_dict(memory)
        draws = generator(experiment.seed, "insider", self.round)
        sizes = Sizes.of_round(experiment.rows(), [*updates]) if experiment.server.by_rows else None
        context = Context(
            list(updates), self.round, model.weights, model.layout, draws, self._root, sizes
        )
        is_private = experiment.protocol.always_audited
        seen = as_masked(rows, rule.directions(context)) if is_private else Matrix(rows)
        try:
            verdict, step = decide(rule, seen, context)
            step, scores = verdict.combine(rows) if step is None else step, verdict.scores.tolist()
        except CannotAggregateError:
            step, scores = torch.zeros_like(model.weights), [0] * len(rows)
        with torch.no_grad():
            loss = self._root.loss(model.weights + experiment.server.learning_rate * step)
        refused = [not own for k, own in zip(updates, scores, strict=True) if k in self.members]
        return Trial(float(loss), rule.state_dict(), fmean(refused))
