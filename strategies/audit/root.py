"""The root data as a rule sees it, in `floa run` and in any Flower app alike."""

from abc import abstractmethod
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from strategies.audit.backend import Backend, Lesson, Relabel, Tensors
from strategies.audit.balanced import BalancedSample
from strategies.audit.batching import InBatches
from strategies.audit.divergence import require_finite
from strategies.audit.grouping import class_groups, evenly_by_class, held_out, pretend_devices
from strategies.audit.subject import Subject
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import prefixed, under
from strategies.rules.root_data import References, Rehearsal, RootData, RootExamples
from strategies.seeding import derive_seed

_LARGEST_LOSS_SAMPLE = 1024
_BALANCED_SAMPLE = 320

Parts = list[tuple[np.ndarray, Relabel | None]]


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
    """Root data whose examples are at hand in `backend`. The auditor trains as a device does.

    Attributes:
        disguise: Changes the lessons whose updates a private round shows to the server: the root
            update, the references and the mislabelled ones.
    """

    backend: Backend
    disguise: Callable[[Lesson], Lesson] | None = None
    _rehearsals: dict[tuple[int, int], Rehearsal | None] = field(default_factory=dict)
    _noises: dict[int, Tensor] = field(default_factory=dict)

    @cached_property
    def subject(self) -> Subject:
        """The global model, with the sample of the examples that losses are measured on."""
        backend, rows = self.backend, self._sample
        inputs, targets = backend.inputs(rows, self._seed("loss")), backend.targets[rows]
        return Subject(backend.network, self.model, inputs, targets, backend.num_classes)

    def loss(self, weights: Tensor, balanced: bool = False) -> Tensor:
        if balanced:
            return self._balanced.loss(weights)
        subject = self.subject
        outputs = self._in_batches.predict(subject.at(weights).model, subject.inputs)
        return self.backend.loss(outputs, subject.targets)

    def references(self, most: int) -> References:
        parts, examples = self._reference_parts(most, np.arange(len(self.backend.labels)))
        found = self._once(f"references-{most}", partial(self.train_on, parts, range(len(parts))))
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

    def buffers(self) -> Tensors:
        if not self.disguise:
            return super().buffers()
        every: Parts = [(np.arange(len(self.backend.labels)), None)]  # blends have other statistics
        return under("buffer", self._once("buffers", partial(self.train_on, every)))

    def train_on(self, parts: Parts, shown: Container[int] = ()) -> Tensors:
        """What `Backend.train` gives for these sets of rows. It leaves no state behind.

        `shown` has the positions of those that need the `disguise`.
        """
        lessons = [Lesson(rows, self._seed(k), change) for k, (rows, change) in enumerate(parts)]
        lessons = [self._disguised(own) if k in shown else own for k, own in enumerate(lessons)]
        return self.backend.train(self.model, self.round, lessons)

    def _train(self) -> Tensors:
        lesson = self._disguised(Lesson(np.arange(len(self.backend.labels)), self._seed()))
        return self.backend.train(self.model, self.round, [lesson], remembers=True)

    def _disguised(self, lesson: Lesson) -> Lesson:
        return self.disguise(lesson) if self.disguise else lesson

    @cached_property
    def _sample(self) -> np.ndarray:
        order = self._rng("loss").permutation(len(self.backend.labels))
        return np.sort(order[:_LARGEST_LOSS_SAMPLE])

    @cached_property
    def _in_batches(self) -> InBatches:
        return InBatches(self.backend.network, self.model, self.subject.inputs)

    @cached_property
    def _balanced(self) -> BalancedSample:
        rows = evenly_by_class(self.backend.labels, _BALANCED_SAMPLE, self._rng("loss"))
        return BalancedSample(self.backend, self.model, rows, self._seed("loss"))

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
        backend, rng = self.backend, self._rng("pretend")
        if not len(held := held_out(backend.labels, rng)):
            return None
        used = np.setdiff1d(np.arange(len(backend.labels)), held)
        parts, examples = self._reference_parts(most, used)
        parts += self._pretended_parts(held, count, rng)
        parts += (wrong := self._mislabelled_parts(used))
        shown = {*range(len(examples)), *range(len(parts) - len(wrong), len(parts))}
        found = self._once(f"rehearsal-{most}-{count}", partial(self.train_on, parts, shown))
        updates, mislabelled = found["updates"].split([len(examples) + count, len(wrong)])
        references, pretenders = require_finite(updates).split([len(examples), count])
        sample = self._balanced
        return Rehearsal(
            References(references, examples),
            pretenders,
            has_classes=bool(backend.num_classes),
            keeps_state="keeps-state" in found,
            layer=sample.largest_layer(
                rng.permutation(np.flatnonzero(~np.isin(sample.rows, held)))
            ),
            mislabelled=mislabelled if wrong and mislabelled.isfinite().all() else None,
            class_means=sample.class_means,
            relabelled=self._relabelled,
            names=backend.names,
            table=sample.table(),
        )

    def _relabelled(self) -> Tensor | None:
        count = self.backend.num_classes
        shift = int(self._rng("relabelled").integers(1, count))
        change = partial(_with_targets, change=lambda targets: (targets + shift) % count)
        (update,) = self.train_on([(self._balanced.rows, change)])["updates"]
        return update if update.isfinite().all() else None

    def _pretended_parts(self, held: np.ndarray, count: int, rng: np.random.Generator) -> Parts:
        """In a regression each has an offset too, of about the size of the model's errors."""
        backend = self.backend
        inputs = backend.inputs(held, self._seed("loss"))
        devices = [held[own] for own in pretend_devices(backend.labels[held], inputs, count, rng)]
        if not backend.is_regression:
            return [(rows, None) for rows in devices]
        offsets = self._balanced.usual_error * rng.standard_normal(count)
        changes = [partial(_with_targets, change=partial(torch.add, other=own)) for own in offsets]
        return list(zip(devices, changes, strict=True))

    def _mislabelled_parts(self, used: np.ndarray) -> Parts:
        """The lower and the upper half of the groups, each with the opposite of its targets."""
        labels, opposite = self.backend.labels[used], self.backend.opposite()
        halves = np.array_split(np.unique(labels), 2)
        if opposite is None or not len(halves[1]):
            return []
        change = partial(_with_targets, change=opposite)
        return [(used[np.isin(labels, half)], change) for half in halves]


def _relabel(inputs: Tensor, targets: Tensor, classes: np.ndarray) -> tuple[Tensor, Tensor]:
    return inputs, torch.from_numpy(np.resize(classes, targets.shape)).to(targets)


def _with_targets(
    inputs: Tensor, targets: Tensor, change: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    return inputs, change(targets)
