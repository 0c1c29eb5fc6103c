"""The root data, as a rule sees it."""

from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from floa_app.data.split import groups_of
from floa_app.training.batches import Job, Poison
from floa_app.training.learner import Learner, Trained
from floa_app.training.network import seeded
from floa_app.training.recipe import example_losses
from floa_app.training.state import MemoryStore, StateStore
from strategies.protocol.buffers import Buffers
from strategies.protocol.global_model import GlobalModel
from strategies.rules import References
from strategies.seeding import derive_seed

_LARGEST_LOSS_SAMPLE = 1024


@dataclass
class Root:
    """The auditor trains as a device does, with a correction term of its own."""

    learner: Learner
    rows: np.ndarray
    num_classes: int
    store: StateStore
    seed: int
    model: GlobalModel
    round: int
    name: str = "auditor"
    _references: dict[int, References] = field(default_factory=dict)

    def update(self) -> Tensor:
        return self._trained.update

    def buffers(self) -> Buffers:
        return self._trained.buffers

    def loss(self, weights: Tensor, balanced: bool = False) -> Tensor:
        inputs, targets, shares = self._sample
        model = GlobalModel(self.model.layout, weights, self.model.buffers)
        outputs, own = self.learner.network.predict(model, inputs), self.learner.recipe.loss
        if not balanced or not self.num_classes:
            return self.learner.recipe.mean_loss(outputs, targets)
        if own is None:
            return example_losses(outputs, targets) @ shares
        return torch.stack(
            [own(outputs[targets == c], targets[targets == c]) for c in targets.unique()]
        ).mean()

    def references(self, most: int) -> References:
        if most not in self._references:
            self._references[most] = self._train_references(most)
        return self._references[most]

    def train_on(self, jobs: list[tuple[np.ndarray, Poison | None]]) -> Tensor:
        """An update for each set of rows, leaving no state behind."""
        made = [Job(rows, self._seed(k), None, poison) for k, (rows, poison) in enumerate(jobs)]
        return torch.stack(
            [t.update for t in self.learner.train(self.model, self.round, made, MemoryStore())]
        )

    @cached_property
    def labels(self) -> np.ndarray:
        """Each row's class; in a regression, the quantile of its target."""
        return groups_of(self.learner.examples.targets[self.rows])

    def _seed(self, *purpose: int | str) -> int:
        return derive_seed(self.seed, self.name, self.round, *purpose)

    @cached_property
    def _trained(self) -> Trained:
        job = Job(self.rows, self._seed(), self.name)
        return self.learner.train(self.model, self.round, [job], self.store)[0]

    @cached_property
    def _sample(self) -> tuple[Tensor, Tensor, Tensor]:
        """The examples that losses are measured on, and their shares of a class-balanced mean."""
        chosen = np.random.default_rng(self._seed("loss")).permutation(len(self.rows))
        chosen = np.sort(chosen[:_LARGEST_LOSS_SAMPLE])
        examples, labels = self.learner.examples, self.labels[chosen]
        rows = torch.from_numpy(self.rows[chosen]).to(examples.targets.device)
        shares = torch.from_numpy(1 / np.bincount(labels)[labels]).to(self.model.weights)
        with seeded(self._seed("loss"), rows.device):
            return examples.inputs_at(rows), examples.targets[rows], shares / shares.sum()

    def _train_references(self, most: int) -> References:
        present = np.unique(self.labels)
        missing = np.setdiff1d(np.arange(self.num_classes), present)
        # Many classes share groups, drawn afresh so that no two are always confused.
        rng = np.random.default_rng(self._seed("groups"))
        room = max(1, round(most * len(present) / (len(present) + len(missing))))
        groups = np.array_split(rng.permutation(present), min(room, len(present)))
        jobs: list[tuple[np.ndarray, Poison | None]] = [
            (self.rows[np.isin(self.labels, group)], None) for group in groups
        ]
        examples = [len(rows) for rows, _ in jobs]
        if len(missing):
            stand_ins = np.array_split(
                rng.permutation(missing), min(max(1, most - room), len(missing))
            )
            sample = rng.permutation(self.rows)[: max(examples)]
            jobs += [(sample, partial(_relabel, classes=classes)) for classes in stand_ins]
        return References(
            self.train_on(jobs), torch.tensor(examples + [0] * (len(jobs) - len(groups)))
        )


def _relabel(inputs: Tensor, targets: Tensor, classes: np.ndarray) -> tuple[Tensor, Tensor]:
    return inputs, torch.from_numpy(np.resize(classes, len(targets))).to(targets)
