"""The root data of someone's own app: a PyTorch module, a data set and a recipe."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from strategies.audit.backend import Backend, Lesson, Loss, Tensors
from strategies.audit.grouping import groups_of
from strategies.audit.subject import run_module
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import prefixed
from strategies.rules.base import require
from strategies.rules.numerics.modes import bearing_one_row

_LABELS = ("label", "labels", "target")


@dataclass(frozen=True)
class RootRecipe:
    """How the auditor trains. The options are those of `serve_auditor`."""

    loss: Loss = nn.functional.cross_entropy
    optimizer: Callable[..., torch.optim.Optimizer] = partial(torch.optim.SGD, lr=0.1)  # noqa: RUF009
    steps: int = 5
    batch_size: int = 32
    num_classes: int | None = None

    def __post_init__(self) -> None:
        require(min(self.steps, self.batch_size) >= 1, "steps and batch_size must be at least 1")


class ModuleBackend(Backend):
    """Trains a copy of `module` on the CPU, with the batches that `floa run` would draw.

    Args:
        module: The app's model.
        data: A data set or a loader of pairs, or of dicts with `label` and one other key.
        recipe: How to train.
    """

    def __init__(self, module: nn.Module, data: Any, recipe: RootRecipe) -> None:
        self.module, self.network = copy.deepcopy(module).cpu(), self
        self._recipe, self.loss = recipe, recipe.loss
        loader = data if isinstance(data, DataLoader) else DataLoader(data, recipe.batch_size)
        with torch.random.fork_rng([]):  # a loader that shuffles does so alike in every process
            torch.default_generator.manual_seed(0)
            require(bool(pairs := list(map(_pair, loader))), "the root data is empty")
        self._inputs, self.targets = map(torch.cat, zip(*pairs, strict=True))
        self.num_classes = self._classes() if recipe.num_classes is None else recipe.num_classes
        targets = self.targets.flatten().long() if self.num_classes else self.targets
        self.labels = groups_of(targets if self.num_classes or targets.ndim > 1 else 1.0 * targets)

    def _classes(self) -> int:
        """As many as the model has outputs, if each target is a whole number below that."""
        if self.targets.is_floating_point() or self.targets[0].numel() > 1:
            return 0
        with torch.no_grad():
            outputs = self.module.eval()(self._inputs[:1])
        count = max(2, outputs.numel()) if isinstance(outputs, Tensor) else 0
        return count if 0 <= self.targets.min() <= self.targets.max() < count else 0

    def predict(self, model: GlobalModel, inputs: Tensor) -> Tensor:
        """The outputs in evaluation mode."""
        return run_module(self.module, model, inputs)

    def inputs(self, rows: np.ndarray, seed: int) -> Tensor:
        return self._inputs[rows]

    def train(
        self, model: GlobalModel, round_: int, lessons: Sequence[Lesson], remembers: bool = False
    ) -> Tensors:
        updates, buffers = [], Tensors()
        for lesson in lessons:
            self.module.train().load_state_dict(model.state_dict())
            with torch.random.fork_rng([]), torch.enable_grad(), bearing_one_row(self.module):
                torch.default_generator.manual_seed(lesson.seed)
                self._learn(lesson)
            state = self.module.state_dict()
            updates.append(model.layout.flatten(state) - model.weights)
            buffers = buffers or {name: state[name].clone() for name in model.buffers}
        return {"updates": torch.stack(updates), **prefixed("buffer", buffers)}

    def _learn(self, lesson: Lesson) -> None:
        recipe, rng = self._recipe, np.random.default_rng(lesson.seed)
        optimizer = recipe.optimizer(self.module.parameters())
        for _ in range(recipe.steps):
            rows = rng.choice(lesson.rows, min(recipe.batch_size, len(lesson.rows)), replace=False)
            batch = self._inputs[rows], self.targets[rows]
            inputs, targets = lesson.relabel(*batch) if lesson.relabel else batch
            optimizer.zero_grad()
            self.loss(self.module(inputs), targets).backward()
            optimizer.step()


def _pair(batch: Any) -> tuple[Tensor, Tensor]:
    if isinstance(batch, Mapping):
        labels = [name for name in batch if name in _LABELS]
        require(len(labels) == 1 == len(batch) - 1, "a dict needs `label` and one other key")
        batch = next(own for name, own in batch.items() if name not in labels), batch[labels[0]]
    require(len(batch) == 2, "the root data must give (input, target) pairs")
    return batch[0], batch[1]
