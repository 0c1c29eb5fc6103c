"""An experiment's root data, on which the auditor trains with the devices' own learner."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from floa_app.training.batches import Job, Noise
from floa_app.training.learner import Learner
from floa_app.training.network import seeded
from floa_app.training.recipe import example_losses
from floa_app.training.state import MemoryStore, StateStore
from floa_app.training.survival import cox_loss
from strategies.audit.backend import Backend, Lesson, Tensors
from strategies.audit.grouping import groups_of
from strategies.private.keystream import repeatable_seed
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import prefixed
from strategies.rules.root_data import Names

_MANY_BATCHES = 16  # a device with more examples has hardly less noise


class LearnerBackend(Backend):
    """The `rows` of a learner's examples as root data. Its trainer's state is `name` in `store`."""

    def __init__(
        self, learner: Learner, rows: np.ndarray, names: Names, store: StateStore, name: str
    ) -> None:
        self._learner, self._rows, self._store, self._name = learner, rows, store, name
        self.network, self.names, self.num_classes = learner.network, names, len(names.classes)
        self.targets = learner.examples.targets[rows]
        self.labels, self.loss = groups_of(self.targets), learner.recipe.mean_loss
        self.example_losses = example_losses if learner.recipe.loss is None else None
        if self._is_survival:  # Cox's loss compares rows, so each group needs all times
            self.labels = self.targets[:, 0].argsort(stable=True).argsort().cpu().numpy() % 2

    @property
    def _is_survival(self) -> bool:
        return self._learner.recipe.loss is cox_loss

    @property
    def is_regression(self) -> bool:
        """Only a loss of ours tells what the targets mean."""
        return super().is_regression and self.example_losses is not None

    def opposite(self) -> Callable[[Tensor], Tensor] | None:
        if self._is_survival:
            return lambda targets: targets * targets.new_tensor([-1, 1])
        return super().opposite()

    def inputs(self, rows: np.ndarray, seed: int) -> Tensor:
        device = self._learner.network.initial.weights.device
        with seeded(seed, device):
            return self._learner.examples.inputs_at(torch.from_numpy(self._rows[rows]).to(device))

    def train(
        self, model: GlobalModel, round_: int, lessons: Sequence[Lesson], remembers: bool = False
    ) -> Tensors:
        store = self._store if remembers else MemoryStore()
        jobs = [
            Job(self._rows[rows], seed, None if k else self._name, relabel)
            for k, (rows, seed, relabel) in enumerate(lessons)
        ]
        trained = self._learner.train(model, round_, jobs, store)
        found = {"updates": torch.stack([own.update for own in trained])}
        if not remembers and store.load(self._name, round_):
            found["keeps-state"] = torch.tensor(True)
        return found | prefixed("buffer", trained[0].buffers)

    def train_noisily(self, model: GlobalModel, round_: int, seed: int) -> Tensors:
        """It trains twice, since the trainer and the optimiser shape the noise."""
        if not self._learner.budget:
            return {}
        size, jobs = self._learner.recipe.batch_size, []
        for count in (_MANY_BATCHES * size, size):
            noise = Noise(self._learner.cost(count), repeatable_seed(seed))
            jobs.append(Job(np.resize(self._rows, count), seed, noise=noise))
        trained = self._learner.train(model, round_, jobs, MemoryStore())
        return {"lengths": torch.stack([own.update.norm() for own in trained])}
