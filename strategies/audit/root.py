"""The root data as a rule sees it, in `floa run` and in any Flower app alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from strategies.audit.batching import InBatches
from strategies.audit.divergence import require_finite
from strategies.audit.grouping import class_groups, held_out, pretend_devices
from strategies.audit.subject import Runner, Subject
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import prefixed, under
from strategies.rules.base import References, Rehearsal, RootData, RootExamples
from strategies.seeding import derive_seed

_LARGEST_LOSS_SAMPLE = 1024
_SPANNING_EXAMPLES = 96

Tensors = dict[str, Tensor]
Loss = Callable[[Tensor, Tensor], Tensor]
Relabel = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
Parts = list[tuple[np.ndarray, Relabel | None]]


class Lesson(NamedTuple):
    """One training from the global model: on which root examples, and how each batch changes."""

    rows: np.ndarray
    seed: int
    relabel: Relabel | None = None


class Backend(ABC):
    """What holds the root examples, trains on them and runs the model. Rows count from 0.

    Attributes:
        network: What runs the model.
        targets: The examples' targets.
        labels: Each example's class; in a regression, the quantile of its target.
        num_classes: Of the task, whether the examples have them or not. 0 for a regression.
        loss: The mean loss of a batch, from its outputs and targets.
        example_losses: Each example's loss, if that is known. It only saves time.
    """

    network: Runner
    targets: Tensor
    labels: np.ndarray
    num_classes: int
    loss: Loss
    example_losses: Loss | None = None

    @abstractmethod
    def inputs(self, rows: np.ndarray, seed: int) -> Tensor:
        """These examples' inputs. `seed` is for any random transform."""

    @abstractmethod
    def train(
        self, model: GlobalModel, round_: int, lessons: Sequence[Lesson], remembers: bool = False
    ) -> Tensors:
        """The `updates`, a row for each lesson, and the first lesson's buffers under `buffer/`.

        A trainer that carries state from round to round adds `keeps-state`. It uses and keeps
        that state only if it `remembers`.
        """

    def opposite(self) -> Callable[[Tensor], Tensor] | None:
        """What turns a batch's targets into their opposite, where there is only one."""
        if self.num_classes == 2:
            return lambda targets: 1 - targets
        if self.num_classes or not self.targets.is_floating_point():
            return None
        return lambda targets: 2 * self.targets.mean(dim=0).to(targets) - targets

    def train_noisily(self, model: GlobalModel, round_: int, seed: int) -> Tensors:
        """If devices add noise, the `lengths` of honest updates with the least and the most."""
        return {}


@dataclass
class RootTraining(RootData):
    """One round's training on the root data, each part of which runs once.

    Attributes:
        model: The round's global model.
        round: Its number.
        kept: The results so far. Another that is given them trains no second time.
        seed: Of the auditor's draws.
        name: The auditor's, which keeps several auditors' draws apart.
    """

    model: GlobalModel
    round: int
    kept: Tensors
    seed: int
    name: str

    def update(self) -> Tensor:
        return require_finite(self._once("trained", self._train)["updates"][0])

    def buffers(self) -> Tensors:
        """The model's buffers after the training that `update` does."""
        return under("buffer", self._once("trained", self._train))

    @abstractmethod
    def _train(self) -> Tensors:
        """On all the examples, in the form of `Backend.train`."""

    def _seed(self, *purpose: int | str) -> int:
        return derive_seed(self.seed, self.name, self.round, *purpose)

    def _rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(self._seed(purpose))

    def _once(self, name: str, train: Callable[[], Tensors]) -> Tensors:
        """What `train` gave when it was first called under this name."""
        if not under(name, self.kept):
            self.kept.update(prefixed(name, train()))
        return {k: own.to(self.model.weights.device) for k, own in under(name, self.kept).items()}


@dataclass
class Root(RootTraining, RootExamples):
    """Root data whose examples are at hand in `backend`. The auditor trains as a device does."""

    backend: Backend
    _rehearsals: dict[tuple[int, int], Rehearsal | None] = field(default_factory=dict)
    _noises: dict[int, Tensor] = field(default_factory=dict)

    @cached_property
    def subject(self) -> Subject:
        """The global model, with the sample of the examples that losses are measured on."""
        backend, rows = self.backend, self._sample
        inputs, targets = backend.inputs(rows, self._seed("loss")), backend.targets[rows]
        return Subject(backend.network, self.model, inputs, targets, backend.num_classes)

    def loss(self, weights: Tensor, balanced: bool = False) -> Tensor:
        backend, subject = self.backend, self._differentiable_at(weights)
        outputs, targets = subject.network.predict(subject.model, subject.inputs), subject.targets
        if not balanced or not backend.num_classes:
            return backend.loss(outputs, targets)
        labels, shares = self._balance
        if backend.example_losses:
            return backend.example_losses(outputs, targets) @ shares
        classes = labels.unique()[:, None] == labels
        return torch.stack([backend.loss(outputs[own], targets[own]) for own in classes]).mean()

    def references(self, most: int) -> References:
        parts, examples = self._reference_parts(most, np.arange(len(self.backend.labels)))
        found = self._once(f"references-{most}", partial(self.train_on, parts))
        return References(require_finite(found["updates"]), examples)

    def rehearse(self, most: int, count: int) -> Rehearsal | None:
        if (most, count) not in self._rehearsals:
            self._rehearsals[most, count] = self._rehearse(most, count)
        return self._rehearsals[most, count]

    def noisy_lengths(self) -> tuple[float, float] | None:
        train = partial(self.backend.train_noisily, self.model, self.round, self._seed("privacy"))
        lengths = self._once("noisy", train).get("lengths")
        return None if lengths is None else (float(lengths.min()), float(lengths.max()))

    def outputs_on_noise(self, weights: Tensor, count: int) -> Tensor:
        if count not in self._noises:
            inputs, draws = self.subject.inputs, torch.Generator().manual_seed(self._seed("noise"))
            noise = torch.rand(count, *inputs.shape[1:], generator=draws).to(inputs.device)
            self._noises[count] = (inputs.min() + noise * (inputs.max() - inputs.min())).to(inputs)
        with torch.no_grad():
            return self.subject.at(weights).outputs(self._noises[count])

    def train_on(self, parts: Parts) -> Tensors:
        """What `Backend.train` gives for these sets of rows. It leaves no state behind."""
        lessons = [Lesson(rows, self._seed(k), change) for k, (rows, change) in enumerate(parts)]
        return self.backend.train(self.model, self.round, lessons)

    def _train(self) -> Tensors:
        lesson = Lesson(np.arange(len(self.backend.labels)), self._seed())
        return self.backend.train(self.model, self.round, [lesson], remembers=True)

    @cached_property
    def _sample(self) -> np.ndarray:
        order = self._rng("loss").permutation(len(self.backend.labels))
        return np.sort(order[:_LARGEST_LOSS_SAMPLE])

    def _differentiable_at(self, weights: Tensor) -> Subject:
        """The subject at these weights, which takes its examples in batches if they are large."""
        return replace(self.subject.at(weights), network=self._in_batches)

    @cached_property
    def _in_batches(self) -> InBatches:
        return InBatches(self.backend.network, self.model, self.subject.inputs)

    @cached_property
    def _balance(self) -> tuple[Tensor, Tensor]:
        """The sample's classes, and each example's share of a class-balanced mean."""
        labels = self.backend.labels[self._sample]
        shares = torch.from_numpy(1 / np.bincount(labels)[labels]).to(self.model.weights)
        return torch.from_numpy(labels).to(shares.device), shares / shares.sum()

    def _reference_parts(self, most: int, used: np.ndarray) -> tuple[Parts, Tensor]:
        """The references' rows among those `used`, and how many the whole root has for each."""
        labels, rng = self.backend.labels, self._rng("groups")
        missing = np.setdiff1d(np.arange(self.backend.num_classes), labels)
        groups, stand_ins = class_groups(np.unique(labels), missing, most, rng)
        parts: Parts = [(used[np.isin(labels[used], group)], None) for group in groups]
        sample = rng.permutation(used)[: max(len(rows) for rows, _ in parts)]
        parts += [(sample, partial(_relabel, classes=classes)) for classes in stand_ins]
        examples = [int(np.isin(labels, group).sum()) for group in groups]
        return parts, torch.tensor(examples + [0] * len(stand_ins))

    def _rehearse(self, most: int, count: int) -> Rehearsal | None:
        labels, rng = self.backend.labels, self._rng("pretend")
        if not len(held := held_out(labels, rng)):
            return None
        used = np.setdiff1d(np.arange(len(labels)), held)
        parts, examples = self._reference_parts(most, used)
        parts += [(held[own], None) for own in pretend_devices(labels[held], count, rng)]
        parts += (wrong := self._mislabelled_parts(used))
        found = self._once(f"rehearsal-{most}-{count}", partial(self.train_on, parts))
        updates, mislabelled = found["updates"].split([len(examples) + count, len(wrong)])
        references, pretenders = require_finite(updates).split([len(examples), count])
        return Rehearsal(
            References(references, examples),
            pretenders,
            keeps_state="keeps-state" in found,
            layer=self._largest_layer(rng.permutation(used)[:_SPANNING_EXAMPLES]),
            accuracy_after=self._accuracy_after if self.backend.num_classes else None,
            mislabelled=mislabelled if wrong and mislabelled.isfinite().all() else None,
        )

    def _mislabelled_parts(self, used: np.ndarray) -> Parts:
        """The lower and the upper half of the groups, each with the opposite of its targets."""
        labels, opposite = self.backend.labels[used], self.backend.opposite()
        halves = np.array_split(np.unique(labels), 2)
        if opposite is None or not len(halves[1]):
            return []
        change = partial(_with_targets, change=opposite)
        return [(used[np.isin(labels, half)], change) for half in halves]

    def _accuracy_after(self, update: Tensor) -> float:
        labels, shares = self._balance
        with torch.no_grad():
            outputs = self.subject.at(self.model.weights + update).outputs(self.subject.inputs)
        return float((outputs.argmax(dim=1) == labels).to(shares) @ shares)

    def _largest_layer(self, rows: np.ndarray) -> tuple[str, Tensor] | None:
        if not (dense := self.subject.dense_layers()):
            return None
        name = max(dense, key=lambda own: dense[own].weight.numel())
        inputs = self.backend.inputs(rows, self._seed("loss"))
        return next(iter(self.subject.layer_inputs(inputs, [name], len(rows)).items()), None)


def _relabel(inputs: Tensor, targets: Tensor, classes: np.ndarray) -> tuple[Tensor, Tensor]:
    return inputs, torch.from_numpy(np.resize(classes, targets.shape)).to(targets)


def _with_targets(
    inputs: Tensor, targets: Tensor, change: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    return inputs, change(targets)
