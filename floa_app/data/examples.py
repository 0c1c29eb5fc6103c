"""Examples in memory, or behind a user's `Dataset`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate

from floa_app.data.fields import fields_of, packed
from floa_app.data.sites import NO_SITE, Sites
from floa_app.support.errors import InputError

OWN_LOSS = "own-loss"
"""The objective of targets that only a task's loss can relate to the outputs."""
SURVIVAL = "survival"
"""That of targets with a time and an event. The model's one output is a log hazard ratio."""

_MOST_CLASSES = 10_000_000


class Examples(Protocol):
    @property
    def targets(self) -> Tensor:
        """Classes as `(n,)` int64, or float32 for a regression."""

    def inputs_at(self, rows: Tensor) -> Tensor:
        """A new tensor of the inputs as the model takes them."""

    def to(self, device: torch.device) -> "Examples": ...


@dataclass(frozen=True)
class TensorExamples:
    """Images stay bytes, and are standardised a batch at a time."""

    inputs: Tensor
    targets: Tensor
    mean: Tensor | None = None
    std: Tensor | None = None

    def inputs_at(self, rows: Tensor) -> Tensor:
        inputs = self.inputs.index_select(0, rows)
        if self.mean is None or self.std is None:
            return inputs
        return inputs.float().sub_(self.mean).div_(self.std)

    def at(self, rows: Tensor) -> "TensorExamples":
        return replace(self, inputs=self.inputs[rows], targets=self.targets[rows])

    def to(self, device: torch.device) -> "TensorExamples":
        return replace(
            self, **{name: t.to(device) for name, t in vars(self).items() if t is not None}
        )


@dataclass(frozen=True)
class DatasetExamples:
    """Read on demand, so that the user's random transforms are drawn afresh."""

    dataset: Any
    targets: Tensor

    def inputs_at(self, rows: Tensor) -> Tensor:
        inputs = default_collate([self.dataset[row][0] for row in rows.tolist()])
        return _for_model(inputs).to(self.targets.device)

    def to(self, device: torch.device) -> "DatasetExamples":
        return replace(self, targets=self.targets.to(device))


@dataclass(frozen=True)
class JoinedExamples:
    """Two sets whose inputs are kept in different forms, as one."""

    first: Examples
    second: Examples

    @cached_property
    def targets(self) -> Tensor:
        return torch.cat([self.first.targets, self.second.targets])

    def inputs_at(self, rows: Tensor) -> Tensor:
        is_second = rows >= (count := len(self.first.targets))
        parts = (self.first, rows[~is_second]), (self.second, rows[is_second] - count)
        inputs = torch.cat([part.inputs_at(own) for part, own in parts if len(own)])
        return inputs[is_second.int().argsort(stable=True).argsort()]

    def to(self, device: torch.device) -> "JoinedExamples":
        return JoinedExamples(self.first.to(device), self.second.to(device))


@dataclass(frozen=True)
class SomeExamples:
    """Those at `rows` of another set, without a copy."""

    whole: Examples
    rows: Tensor

    @cached_property
    def targets(self) -> Tensor:
        return self.whole.targets[self.rows]

    def inputs_at(self, rows: Tensor) -> Tensor:
        return self.whole.inputs_at(self.rows[rows])

    def to(self, device: torch.device) -> "SomeExamples":
        return SomeExamples(self.whole.to(device), self.rows.to(device))


def concatenated(parts: Sequence[TensorExamples]) -> TensorExamples:
    if len(parts) == 1:
        return parts[0]
    inputs, targets = zip(*((part.inputs, part.targets) for part in parts), strict=True)
    return replace(parts[0], inputs=torch.cat(inputs), targets=torch.cat(targets))


def joined(first: Examples, second: Examples) -> Examples:
    if (
        isinstance(first, TensorExamples)
        and isinstance(second, TensorExamples)
        and first.inputs.dtype == second.inputs.dtype
        and (first.mean is None) == (second.mean is None)
    ):
        return concatenated([first, second])
    return JoinedExamples(first, second)


@dataclass(frozen=True)
class Data:
    train: Examples
    test: Examples
    classes: tuple[str, ...]
    """The classes' names; empty for a regression."""
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    """How raw inputs become the model's, as JSON. It is saved with the model."""
    sites: Sites | None = None
    root_examples: int = 0
    """So many at the end of `train` are the auditor's own, and belong to no device."""
    warnings: tuple[str, ...] = ()
    objective: str = ""
    """`mask`, `labels`, `next-word`, `survival` or `own-loss`, for no classes or regression."""
    with_word: Callable[[Tensor, str], Tensor] | None = None
    """For texts: these inputs, had they begun with that word."""
    row_groups: np.ndarray | None = None
    """For each training example but the auditor's own, a number that one person's rows share."""
    survey: Mapping[str, Any] | None = None
    """What the survey of a simulation's sites found, as `survey.json` has it."""

    def at_sites(self, sites: Sites | None) -> "Data":
        """A test set that came from elsewhere belongs to none of them."""
        if sites and not len(sites.of_test):
            sites = replace(sites, of_test=np.full(len(self.test.targets), NO_SITE))
        return replace(self, sites=sites)

    @property
    def num_outputs(self) -> int:
        if self.objective == SURVIVAL:
            return 1
        return len(self.classes) or self.train.targets[0].numel()

    def description(self) -> dict[str, Any]:
        """What a party without this data needs, to build the model and read data of its own."""
        with torch.random.fork_rng([]):
            inputs, targets = self.sample(1)
        return {
            "classes": list(self.classes),
            "input-shape": list(inputs.shape[1:]),
            "integer-inputs": not inputs.is_floating_point(),
            "target-shape": list(targets.shape[1:]),
            "preprocessing": dict(self.preprocessing),
            **({"objective": self.objective} if self.objective else {}),
        }

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        targets = self.train.targets[:count]
        return self.train.inputs_at(torch.arange(len(targets), device=targets.device)), targets

    def to(self, device: torch.device) -> "Data":
        return replace(self, train=self.train.to(device), test=self.test.to(device))


def from_datasets(train: Any, test: Any, several_labels: bool = False) -> Data:
    """`several_labels` says that the loss takes each target for a yes or a no."""
    parts: list[Any] = [_examples(train, "train"), _examples(test, "test")]
    how = {}
    if isinstance(first := default_collate([train[0][0]]), Mapping):
        how = {"kind": "fields", "fields": fields_of(first)}
    targets = torch.cat([part.targets for part in parts])
    is_class = not targets.is_floating_point() and targets[0].numel() == 1
    if several_labels and not is_class and bool(((targets == 0) | (targets == 1)).all()):
        train, test = (replace(part, targets=part.targets.float()) for part in parts)
        return Data(train, test, (), how, objective="labels")
    if not is_class and not targets.is_floating_point():
        return Data(parts[0], parts[1], (), how, objective="mask")
    train, test = (replace(p, targets=p.targets.flatten()) if is_class else p for p in parts)
    return replace(of_examples(train, test), preprocessing=how)


def of_examples(train: Examples, test: Examples) -> Data:
    """Whole-number targets are classes, and any others a regression."""
    targets = torch.cat([train.targets, test.targets])
    if targets.is_floating_point():
        if not targets.isfinite().all():
            raise InputError("a target is NaN or infinite")
        return Data(train, test, ())
    if targets.ndim != 1 or targets.min() < 0:
        raise InputError("a whole-number target must be one class, counted from 0")
    if targets.max() >= _MOST_CLASSES:
        raise InputError(f"a class has the number {int(targets.max()):,}; count them from 0")
    return Data(train, test, tuple(map(str, range(int(targets.max()) + 1))))


def _examples(dataset: Any, name: str) -> TensorExamples | DatasetExamples:
    if len(dataset) == 0:
        raise InputError(f"the {name} set is empty")
    if not isinstance(dataset[0], tuple | list) or len(dataset[0]) != 2:
        raise InputError(f"each item of the {name} set must be an (input, target) pair")
    if type(dataset) is TensorDataset:
        return TensorExamples(_for_model(dataset.tensors[0]), _as_targets(dataset.tensors[1]))
    targets = default_collate([dataset[row][1] for row in range(len(dataset))])
    return DatasetExamples(dataset, _as_targets(targets))


def _for_model(inputs: Tensor | Mapping[str, Tensor]) -> Tensor:
    if isinstance(inputs, Mapping):
        return packed(inputs)
    return inputs.float() if inputs.is_floating_point() else inputs


def _as_targets(targets: Tensor) -> Tensor:
    return targets.float() if targets.is_floating_point() else targets.long()
