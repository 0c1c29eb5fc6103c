"""Run a trainer for many parties, together where that is faster."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from floa_app.data.examples import Examples
from floa_app.training.batches import Job, draw_batches
from floa_app.training.grouping import form_groups, largest_group
from floa_app.training.local import LocalTraining, Trainer
from floa_app.training.network import Network, seeded
from floa_app.training.recipe import Recipe
from floa_app.training.state import StateStore
from strategies.protocol.global_model import GlobalModel


@dataclass(frozen=True)
class Trained:
    update: Tensor
    buffers: Mapping[str, Tensor]


@dataclass
class Learner:
    network: Network
    examples: Examples
    recipe: Recipe
    trainer: Trainer

    @cached_property
    def group_size(self) -> int:
        return largest_group(self.network, self.examples, self.recipe)

    def groups(self, jobs: Sequence[Job]) -> Iterator[list[int]]:
        return form_groups(jobs, self.recipe, self.group_size)

    def train(
        self, model: GlobalModel, round_: int, jobs: Sequence[Job], store: StateStore
    ) -> list[Trained]:
        done: dict[int, Trained] = {}
        for group in self.groups(jobs):
            results = self.train_group(model, round_, [jobs[i] for i in group], store)
            done.update(zip(group, results, strict=True))
        return [done[position] for position in range(len(jobs))]

    def train_group(
        self, model: GlobalModel, round_: int, jobs: Sequence[Job], store: StateStore
    ) -> list[Trained]:
        saved = [store.load(job.state_key, round_ - 1) if job.state_key else {} for job in jobs]
        batches = draw_batches(self.examples, jobs, self.recipe)
        frozen = {k: job.frozen for k, job in enumerate(jobs) if job.frozen is not None}
        local = LocalTraining(self.network, self.recipe, model, round_, batches, saved, frozen)
        with seeded(jobs[0].seed, model.weights.device), torch.no_grad():
            updates = self.trainer.train(local)
        if not isinstance(updates, Tensor) or updates.shape != local.weights.shape:
            raise ValueError(f"the trainer must return a {tuple(local.weights.shape)} tensor")
        for k, job in enumerate(jobs):
            if job.state_key and local.states:
                store.save(job.state_key, round_, {name: s[k] for name, s in local.states.items()})
        return [Trained(update, local.buffers) for update in updates]
