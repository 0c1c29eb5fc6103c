"""One site's own model: the shared one, that one adapted, or one from its own rows alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, islice

import numpy as np
import torch
from torch import Tensor

from floa_app.data.examples import SURVIVAL
from floa_app.finishing.boosting import boosted
from floa_app.finishing.calibration import Calibration, outside_the_commonest
from floa_app.finishing.validation import is_better
from floa_app.models.tables import linear_part
from floa_app.parties.experiment import Experiment
from floa_app.training.batches import Job
from floa_app.training.evaluation import Evaluator
from floa_app.training.learner import Learner
from floa_app.training.recipe import Recipe
from floa_app.training.state import MemoryStore
from floa_app.training.trainers.sgd import SGD
from strategies.protocol.global_model import GlobalModel
from strategies.seeding import derive_seed

_BOOSTING, _TRAINING = (100, 15), (30, 4)  # the most steps, and the most in a row without a gain
_FEWEST_ROWS, _FEWEST_OUTCOMES = 3, 5
_MOST_BOOSTED_ROWS = 20_000


@dataclass
class Site:
    """The device with this number. `validation` holds its own validation rows, and no others."""

    experiment: Experiment
    device: int
    validation: Evaluator
    _rivals: tuple[GlobalModel, dict[str, GlobalModel]] | None = field(default=None, init=False)

    def rivals(self, shared: GlobalModel) -> dict[str, GlobalModel]:
        """The `adapted` model, and the one from its own rows `alone`. Each is trained once."""
        if self._rivals is None or self._rivals[0] is not shared:
            self._rivals = shared, {"adapted": self.trained(shared), "alone": self.trained(None)}
        return self._rivals[1]

    def best(self, shared: GlobalModel, calibration: Calibration) -> tuple[str, GlobalModel]:
        """`shared`, `adapted` or `alone`, and that model.

        The shared one stays unless another halves its loss or beats it by two standard errors,
        since these very rows stopped the others.
        """
        if not self._can_tell():
            return "shared", shared
        own = self.rivals(shared)
        kind = min(own, key=lambda name: self._loss(own[name]))
        before, after = (
            calibration(self.validation.outputs(shared)),
            self.validation.outputs(own[kind]),
        )
        loss, targets = self.validation.recipe.mean_loss, self._targets
        is_halved = 0 <= 2 * loss(after, targets) < loss(before, targets)
        is_gain = is_halved or is_better(after, before, targets, loss)
        return (kind, own[kind]) if is_gain else ("shared", shared)

    def trained(self, start: GlobalModel | None) -> GlobalModel:
        """From `start` or from nothing, for as long as the validation loss falls."""
        if names := linear_part(self.experiment.learner.network.module):
            models, (most, patience) = self._boosted(start, *names), _BOOSTING
        else:
            models, (most, patience) = self._descended(start), _TRAINING
        best, lowest, found_at = start or self.experiment.initial_model, math.inf, -1
        for step, model in enumerate(islice(models, most)):
            if (loss := self._loss(model)) < lowest:
                best, lowest, found_at = model, loss, step
            elif step - found_at >= patience:
                break
        return best

    @cached_property
    def _targets(self) -> Tensor:
        return self.validation.examples.targets[self.validation.rows]

    def _can_tell(self) -> bool:
        """Rows without a positive would favour a model that never finds one."""
        if self.experiment.data.classes:
            return outside_the_commonest(self._targets) >= _FEWEST_OUTCOMES
        if self.experiment.data.objective == SURVIVAL:
            return int(self._targets[:, 1].sum()) >= _FEWEST_OUTCOMES
        return len(self._targets) >= _FEWEST_ROWS

    def _loss(self, model: GlobalModel) -> float:
        loss = self.validation.recipe.mean_loss(self.validation.outputs(model), self._targets)
        return float(loss.nan_to_num(math.inf))

    def _boosted(self, start: GlobalModel | None, weight: str, bias: str) -> Iterator[GlobalModel]:
        experiment, first = self.experiment, self.experiment.initial_model
        start = start or replace(first, weights=torch.zeros_like(first.weights))
        own = np.random.default_rng(0).permutation(experiment.split.devices[self.device])
        rows = torch.from_numpy(own[:_MOST_BOOSTED_ROWS]).to(experiment.device)
        examples, loss = experiment.data.train, self.validation.recipe.mean_loss
        inputs, outputs = (
            examples.inputs_at(rows),
            replace(self.validation, rows=rows).outputs(start),
        )
        widths = _widths(experiment) or [1] * inputs[0].numel()
        for changes in boosted(inputs.flatten(1), outputs, examples.targets[rows], loss, widths):
            views = start.layout.views(weights := start.weights.clone())
            for name, change in zip((weight, bias), changes, strict=True):
                views[name].add_(change)
            yield replace(start, weights=weights)

    def _descended(self, start: GlobalModel | None) -> Iterator[GlobalModel]:
        usual, model = self.experiment.learner, start or self.experiment.initial_model
        recipe = replace(usual.recipe, steps=max(usual.recipe.steps, Recipe.steps))
        learner = Learner(usual.network, usual.examples, recipe, SGD())
        for round_ in count(1):
            seed = derive_seed(self.experiment.seed, "adapt", self.device, round_)
            job = Job(self.experiment.split.devices[self.device], seed)
            (trained,) = learner.train(model, round_, [job], MemoryStore())
            yield (
                model := GlobalModel(model.layout, model.weights + trained.update, trained.buffers)
            )


def _widths(experiment: Experiment) -> list[int]:
    """Each column's number of inputs, if the data is a table that was shaped for the model."""
    features = experiment.data.preprocessing.get("features", [])
    return [len(own.get("centres", [0])) for own in features]
