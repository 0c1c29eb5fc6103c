"""`cleanse` for a run's model, as its auditor carries it out."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from floa_app.cleansing.distillation import Lessons
from floa_app.training.network import Network
from floa_app.training.recipe import Loss
from strategies.protocol.global_model import GlobalModel

_FEWEST, _FEWEST_A_CLASS = 50, 8
_FOLDS = 5


@dataclass(frozen=True)
class Cleanser:
    """How a model is distilled.

    Attributes:
        network: What runs the model.
        fresh: Makes an untrained model from a seed. A student that started where its teacher did
            could pick up more than it is shown.
        classes: How many there are; 0 if the outputs are no logits.
        columns: For a table, each column's number of inputs.
        clean: The inputs of `cleanse-dataset`, if there is one.
        steps: The student's; 0 suits its kind.
    """

    network: Network
    fresh: Callable[[int], GlobalModel]
    classes: int
    columns: Sequence[int] = ()
    clean: Tensor | None = None
    steps: int = 0

    def student(self, teacher: GlobalModel, root: Callable[[], Tensor], seed: int) -> GlobalModel:
        """A fresh model with the teacher's answers. `root` gives the inputs, if need be."""
        lessons = self._lessons(root() if self.clean is None else self.clean)
        taught = lessons.taught(self._module(seed), partial(self.network.predict, teacher), seed)
        return teacher.with_state(taught.state_dict())

    def alone(self, inputs: Tensor, targets: Tensor, loss: Loss, seed: int) -> GlobalModel:
        """For comparison: a fresh model that learns these examples and nothing else."""
        trained = self._lessons(inputs).labelled(self._module(seed), targets, loss, seed)
        return self.network.initial.with_state(trained.state_dict())

    def cross_validated(self, inputs: Tensor, targets: Tensor, loss: Loss) -> Tensor:
        """Each example's outputs by a model that learnt the other four fifths `alone`."""
        folds = torch.arange(len(inputs), device=inputs.device) % min(_FOLDS, len(inputs))
        parts = []
        for is_held in (folds == own for own in folds.unique()):
            model = self.alone(inputs[~is_held], targets[~is_held], loss, seed=0)
            parts.append(self.network.predict(model, inputs[is_held]).detach())
        return torch.cat(parts)[folds.argsort(stable=True).argsort()]

    def count(self, root_size: int) -> int:
        """How many examples the student learns from."""
        return root_size if self.clean is None else len(self.clean)

    def caution(self, root_size: int) -> str:
        """A warning if they are too few to pass on what the devices have taught the model."""
        count, needed = self.count(root_size), max(_FEWEST, _FEWEST_A_CLASS * self.classes)
        if count >= needed:
            return ""
        return (
            f"cleanse has only {count:,} clean examples, so the cleansed model may be no better "
            f"than one from the root data alone; give at least {needed:,} in cleanse-dataset."
        )

    def _lessons(self, inputs: Tensor) -> Lessons:
        device = self.network.initial.weights.device
        return Lessons(inputs.to(device), bool(self.classes), self.columns, self.steps)

    def _module(self, seed: int) -> nn.Module:
        module = copy.deepcopy(self.network.module)
        module.load_state_dict(self.network.state_dict(self.fresh(seed)))
        return module
