"""What attackers who know the defence have: the rule, and their own data in the root's place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from floa_app.parties.experiment import Experiment
from floa_app.parties.root_backend import LearnerBackend
from floa_app.training.state import StateStore
from strategies.audit.root import Root
from strategies.protocol.global_model import GlobalModel
from strategies.rules import CannotAggregateError, Context
from strategies.seeding import derive_seed, generator

_FEWEST_EXAMPLES = 100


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
        classes = experiment.data.classes
        backend = LearnerBackend(experiment.learner, rows, classes, self.store, "insider")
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

    def rehearse(
        self, crafted: Tensor, memory: Mapping[str, Tensor]
    ) -> tuple[float, Mapping[str, Tensor]]:
        experiment, model = self.experiment, self.model
        updates = {**self.updates, **dict(zip(self.members, crafted, strict=True))}
        rule = experiment.make_rule()
        rule.load_state_dict(memory)
        draws = generator(experiment.seed, "insider", self.round)
        context = Context(list(updates), self.round, model.weights, model.layout, draws, self._root)
        try:
            step = rule(torch.stack(list(updates.values())), context).step
        except CannotAggregateError:
            step = torch.zeros_like(model.weights)
        with torch.no_grad():
            loss = self._root.loss(model.weights + experiment.server.learning_rate * step)
        return float(loss), rule.state_dict()
