"""Run a trainer for many parties, together where that is faster."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from threading import Lock

import torch
from torch import Tensor

from floa_app.data.examples import Examples, TensorExamples
from floa_app.training.batches import Job, Poison, batch_sizes, draw_batches
from floa_app.training.budget import Budget, Spending
from floa_app.training.compact import Compact, is_resnet
from floa_app.training.fast.threads import a_core_each
from floa_app.training.grouping import form_groups, largest_group
from floa_app.training.local import LocalTraining, Trainer
from floa_app.training.network import Network, seeded
from floa_app.training.noisy import NoisyGradients
from floa_app.training.recipe import Recipe
from floa_app.training.state import StateStore
from strategies.protocol.global_model import GlobalModel

_ONE_AT_A_TIME = Lock()
"""Around what threads share: the store, an attack's code, and PyTorch's global generator."""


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
    budget: Budget | None = None

    @cached_property
    def group_size(self) -> int:
        return largest_group(self.network, self.examples, self.recipe)

    @cached_property
    def compact(self) -> Compact | None:
        """The network's faster form, if it has one."""
        if not (self._is_ordinary and is_resnet(self.network.module)):
            return None
        return Compact(self.network, self._example, keep_all=bool(self.recipe.weight_decay))

    @cached_property
    def in_threads(self) -> bool:
        """Whether a group's devices get a core each, in place of sharing every operation."""
        fast = self._is_ordinary and (self.compact or self.network.allows_threads(self._example))
        return bool(fast) and self.recipe.loss is None

    @property
    def _is_ordinary(self) -> bool:
        """On the CPU, with nothing in the training that could notice a short cut."""
        return (
            not self.network.initial.weights.is_cuda
            and isinstance(self.examples, TensorExamples)
            and self.recipe.optimizer is None
            and self.recipe.precision == torch.float32
            and self.trainer.coordinatewise
            and self.budget is None
        )

    @property
    def _example(self) -> Tensor:
        return self.examples.inputs_at(torch.tensor([0]))

    def groups(self, jobs: Sequence[Job]) -> Iterator[list[int]]:
        if jobs and self.in_threads and torch.get_num_threads() > 1:
            return iter([list(range(len(jobs)))])
        return form_groups(jobs, self.recipe, 1 if self.budget else self.group_size)

    def cost(self, count: int) -> Spending:
        """Of a round on so many examples, from the budget of privacy."""
        assert self.budget is not None
        steps = len(batch_sizes(count, self.recipe))
        return self.budget.for_a_round(self.recipe.batch_size / count, steps)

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
        model = self.compact.model(model) if self.compact else model
        with seeded(jobs[0].seed, model.weights.device), torch.no_grad():
            if not self.in_threads:
                return self._train(model, round_, jobs, store)
            alone = [replace(j, poison=j.poison and _own_draws(j.poison, j.seed)) for j in jobs]
            return a_core_each(lambda job: self._train(model, round_, [job], store)[0], alone)

    def _train(
        self, model: GlobalModel, round_: int, jobs: Sequence[Job], store: StateStore
    ) -> list[Trained]:
        with _ONE_AT_A_TIME:
            saved = [store.load(j.state_key, round_ - 1) if j.state_key else {} for j in jobs]
        batches, noisy = draw_batches(self.examples, jobs, self.recipe), None
        if self.budget:
            own = self.budget.clip, self.trainer.gradients_per_batch, self.group_size
            noisy = NoisyGradients(self.network, self.recipe, jobs[0], *own)
            batches = noisy.batches(self.examples)
        frozen = {k: job.frozen for k, job in enumerate(jobs) if job.frozen is not None}
        network, expand = self.network, lambda values: values
        if compact := self.compact:
            network, expand = compact.network(), compact.expand
            saved = [{name: compact.shrink(state) for name, state in s.items()} for s in saved]
            frozen = {k: compact.shrink(mask) for k, mask in frozen.items()}
        local = LocalTraining(network, self.recipe, model, round_, batches, saved, frozen, noisy)
        updates = self.trainer.train(local)
        if not isinstance(updates, Tensor) or updates.shape != local.weights.shape:
            raise ValueError(f"the trainer must return a {tuple(local.weights.shape)} tensor")
        for k, job in enumerate(jobs):
            if job.state_key and local.states:
                states = {name: expand(state[k]) for name, state in local.states.items()}
                with _ONE_AT_A_TIME:
                    store.save(job.state_key, round_, states)
        return [Trained(expand(update), local.buffers) for update in updates]


def _own_draws(poison: Poison, seed: int) -> Poison:
    """`poison`, drawing from the global generator what it would if its device trained alone."""
    state = torch.Generator().manual_seed(seed).get_state()

    def in_turn(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal state
        with _ONE_AT_A_TIME:
            torch.set_rng_state(state)
            poisoned = poison(inputs, targets)
            state = torch.get_rng_state()
        return poisoned

    return in_turn
