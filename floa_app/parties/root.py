"""The root data, as a rule sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from floa_app.cleansing.subject import Subject
from floa_app.data.split import groups_of
from floa_app.parties.pretenders import held_out, pretend_devices
from floa_app.training.batches import Job, Noise, Poison
from floa_app.training.layers import dense_layers, layer_inputs
from floa_app.training.learner import Learner
from floa_app.training.network import seeded
from floa_app.training.recipe import example_losses
from floa_app.training.state import MemoryStore, StateStore
from strategies.audit.divergence import require_finite
from strategies.private.keystream import repeatable_seed
from strategies.protocol.buffers import Buffers
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import prefixed, under
from strategies.rules import References
from strategies.rules.base import Rehearsal
from strategies.seeding import derive_seed

_LARGEST_LOSS_SAMPLE = 1024
_SPANNING_EXAMPLES = 96
_LEAST_GAP = 1.0  # or any update would be large beside a model that has learnt nothing
_MANY_BATCHES = 16  # a device with more examples has hardly less noise

Jobs = list[tuple[np.ndarray, Poison | None]]
Tensors = dict[str, Tensor]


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
    kept: dict[str, Tensor] = field(default_factory=dict)
    """The results of its training. Another `Root` that is given them trains no second time."""
    _rehearsals: dict[tuple[int, int], Rehearsal | None] = field(default_factory=dict)
    _noises: dict[int, Tensor] = field(default_factory=dict)

    def update(self) -> Tensor:
        return require_finite(self._once("trained", self._train)["update"])

    def buffers(self) -> Buffers:
        return under("buffer", self._once("trained", self._train))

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
        jobs, examples = self._reference_jobs(most, np.ones(len(self.rows), bool))
        found = self._once(f"references-{most}", lambda: {"updates": self.train_on(jobs)})
        return References(require_finite(found["updates"]), examples)

    def rehearse(self, most: int, count: int) -> Rehearsal | None:
        if (most, count) not in self._rehearsals:
            self._rehearsals[most, count] = self._rehearse(most, count)
        return self._rehearsals[most, count]

    def noisy_lengths(self) -> tuple[float, float] | None:
        if not self.learner.budget:
            return None
        least, most = sorted(self._once("noisy", self._train_noisily)["lengths"].tolist())
        return least, most

    def outputs_on_noise(self, weights: Tensor, count: int) -> Tensor:
        if count not in self._noises:
            inputs, draws = self._sample[0], torch.Generator().manual_seed(self._seed("noise"))
            noise = torch.rand(count, *inputs.shape[1:], generator=draws).to(inputs.device)
            self._noises[count] = (inputs.min() + noise * (inputs.max() - inputs.min())).to(inputs)
        with torch.no_grad():
            return self.subject().at(weights).outputs(self._noises[count])

    def subject(self) -> Subject:
        return Subject(self.learner.network, self.model, *self._sample[:2], self.num_classes)

    def train_on(self, jobs: Jobs) -> Tensor:
        """An update for each set of rows, leaving no state behind."""
        trained = self.learner.train(self.model, self.round, self._jobs(jobs), MemoryStore())
        return torch.stack([own.update for own in trained])

    @cached_property
    def labels(self) -> np.ndarray:
        """Each row's class; in a regression, the quantile of its target."""
        return groups_of(self.learner.examples.targets[self.rows])

    def _seed(self, *purpose: int | str) -> int:
        return derive_seed(self.seed, self.name, self.round, *purpose)

    def _once(self, name: str, train: Callable[[], Tensors]) -> Tensors:
        """What `train` gave when it was first called under this name."""
        if not under(name, self.kept):
            self.kept.update(prefixed(name, train()))
        return {k: own.to(self.model.weights.device) for k, own in under(name, self.kept).items()}

    def _train(self) -> Tensors:
        job = Job(self.rows, self._seed(), self.name)
        (trained,) = self.learner.train(self.model, self.round, [job], self.store)
        return {"update": trained.update, **prefixed("buffer", trained.buffers)}

    def _train_noisily(self) -> Tensors:
        """Two updates' lengths, since the trainer and the optimiser shape the noise."""
        size, jobs = self.learner.recipe.batch_size, []
        for count in (_MANY_BATCHES * size, size):
            noise = Noise(self.learner.cost(count), repeatable_seed(self._seed("privacy")))
            jobs.append(Job(np.resize(self.rows, count), self._seed("privacy"), noise=noise))
        trained = self.learner.train(self.model, self.round, jobs, MemoryStore())
        return {"lengths": torch.stack([own.update.norm() for own in trained])}

    @cached_property
    def _sample(self) -> tuple[Tensor, Tensor, Tensor]:
        """The examples that losses are measured on, and their shares of a class-balanced mean."""
        chosen = np.random.default_rng(self._seed("loss")).permutation(len(self.rows))
        chosen = np.sort(chosen[:_LARGEST_LOSS_SAMPLE])
        examples, labels = self.learner.examples, self.labels[chosen]
        rows = torch.from_numpy(self.rows[chosen]).to(examples.targets.device)
        shares = torch.from_numpy(1 / np.bincount(labels)[labels]).to(self.model.weights)
        return self._inputs(self.rows[chosen]), examples.targets[rows], shares / shares.sum()

    def _reference_jobs(self, most: int, used: np.ndarray) -> tuple[Jobs, Tensor]:
        """On the `used` rows, with how many examples the whole root has for each."""
        present = np.unique(self.labels)
        missing = np.setdiff1d(np.arange(self.num_classes), present)
        # Many classes share groups, drawn afresh so that no two are always confused.
        rng = np.random.default_rng(self._seed("groups"))
        room = max(1, round(most * len(present) / (len(present) + len(missing))))
        groups = np.array_split(rng.permutation(present), min(room, len(present)))
        members = [np.isin(self.labels, group) for group in groups]
        jobs: Jobs = [(self.rows[own & used], None) for own in members]
        if len(missing):
            stand_ins = np.array_split(
                rng.permutation(missing), min(max(1, most - room), len(missing))
            )
            sample = rng.permutation(self.rows[used])[: max(len(rows) for rows, _ in jobs)]
            jobs += [(sample, partial(_relabel, classes=classes)) for classes in stand_ins]
        examples = [int(own.sum()) for own in members]
        return jobs, torch.tensor(examples + [0] * (len(jobs) - len(groups)))

    def _rehearse(self, most: int, count: int) -> Rehearsal | None:
        rng = np.random.default_rng(self._seed("pretend"))
        if not len(held := held_out(self.labels, rng)):
            return None
        used = ~np.isin(np.arange(len(self.rows)), held)
        jobs, examples = self._reference_jobs(most, used)
        shared_out = pretend_devices(self.labels[held], count, rng)
        made = self._jobs([*jobs, *((self.rows[held[own]], None) for own in shared_out)])
        found = self._once(f"rehearsal-{most}-{count}", partial(self._train_rehearsal, made))
        updates = require_finite(found["updates"])
        return Rehearsal(
            References(updates[: len(jobs)], examples),
            updates[len(jobs) :],
            keeps_state=bool(found["keeps-state"]),
            layer=self._largest_layer(rng.permutation(self.rows[used])[:_SPANNING_EXAMPLES]),
            accuracy_after=self._accuracy_after if self.num_classes else None,
            separating=found.get("separating"),
        )

    def _train_rehearsal(self, jobs: list[Job]) -> Tensors:
        first, scratch = replace(jobs[0], state_key="first"), MemoryStore()
        trained = self.learner.train(self.model, self.round, [first, *jobs[1:]], scratch)
        found = {
            "updates": torch.stack([own.update for own in trained]),
            "keeps-state": torch.tensor(bool(scratch.load("first", self.round))),
        }
        if self.num_classes == 2 and (separating := self._separating()) is not None:
            found["separating"] = separating
        return found

    def _separating(self) -> Tensor | None:
        """The gradient of the gap between the two classes' mean logits, over that gap."""
        inputs, targets, shares = self._sample
        if len(targets.unique()) < 2:
            return None
        with torch.enable_grad():
            weights = self.model.weights.detach().requires_grad_()
            outputs = self.subject().at(weights).outputs(inputs)
            gap = (outputs[:, 1] - outputs[:, 0]) @ (2 * shares * (2 * targets - 1))
            (gradient,) = torch.autograd.grad(gap, weights)
        return gradient / gap.detach().clamp(min=_LEAST_GAP)

    def _accuracy_after(self, update: Tensor) -> float:
        inputs, targets, shares = self._sample
        with torch.no_grad():
            outputs = self.subject().at(self.model.weights + update).outputs(inputs)
        return float((outputs.argmax(dim=1) == targets).to(shares) @ shares)

    def _largest_layer(self, rows: np.ndarray) -> tuple[str, Tensor] | None:
        network = self.learner.network
        if not (dense := dense_layers(network)):
            return None
        name = max(dense, key=lambda own: dense[own].weight.numel())
        found = layer_inputs(network, self.model, self._inputs(rows), [name], len(rows))
        return next(iter(found.items()), None)

    def _inputs(self, rows: np.ndarray) -> Tensor:
        device = self.model.weights.device
        with seeded(self._seed("loss"), device):
            return self.learner.examples.inputs_at(torch.from_numpy(rows).to(device))

    def _jobs(self, jobs: Jobs) -> list[Job]:
        return [Job(rows, self._seed(k), None, poison) for k, (rows, poison) in enumerate(jobs)]


def _relabel(inputs: Tensor, targets: Tensor, classes: np.ndarray) -> tuple[Tensor, Tensor]:
    return inputs, torch.from_numpy(np.resize(classes, len(targets))).to(targets)
