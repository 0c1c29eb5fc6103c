"""Estimate the theorem's constants along a short clean run."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from floa_app.parties.experiment import Experiment
from floa_app.studies.bound.theorem import Constants
from floa_app.support.errors import RunError
from floa_app.training.network import seeded
from strategies.protocol.global_model import GlobalModel

_DEVICES, _EXAMPLES_EACH = 20, 250
_OPTIMUM_ITERATIONS = 60
_CONVEXITY_PROBES = 8


class Objective:
    """F, the mean of the devices' losses, on a fixed sample of their data."""

    def __init__(self, experiment: Experiment) -> None:
        self._learner, self._start = experiment.learner, experiment.initial_model
        rng, examples = np.random.default_rng(0), experiment.data.train
        parts = [
            rng.permutation(part)[:_EXAMPLES_EACH] for part in experiment.split.devices[:_DEVICES]
        ]
        rows = [torch.from_numpy(part).to(experiment.device) for part in parts]
        with seeded(0):
            self._parts = [(examples.inputs_at(own), examples.targets[own]) for own in rows]

    def losses(self, weights: Tensor) -> list[Tensor]:
        model = GlobalModel(self._start.layout, weights, self._start.buffers)
        predict, loss = self._learner.network.predict, self._learner.recipe.mean_loss
        return [loss(predict(model, inputs), targets) for inputs, targets in self._parts]

    def __call__(self, weights: Tensor) -> Tensor:
        return torch.stack(self.losses(weights)).mean()

    def gradients(self, weights: Tensor) -> Tensor:
        weights = weights.detach().requires_grad_()
        return torch.stack(
            [
                torch.autograd.grad(loss, weights, retain_graph=True)[0]
                for loss in self.losses(weights)
            ]
        )


@dataclass(frozen=True)
class Estimate:
    constants: Constants
    least_loss: float
    convex: bool
    """False if a probe found a midpoint above its chord. True proves nothing."""


def estimate(objective: Objective, path: Sequence[Tensor]) -> Estimate:
    """`path` holds the global weights at the start and after each round."""
    losses = [float(objective(weights)) for weights in path]
    if not np.isfinite(losses).all():
        raise RunError(
            "the clean run diverged, so no constant can be estimated; lower learning-rate"
        )
    optimum = _minimise(objective, path[-1])
    least = min(float(objective(optimum)), *losses)
    smoothness = lipschitz = 0.0
    divergences, before = [], None
    for weights in path:
        gradients = objective.gradients(weights)
        lipschitz = max(lipschitz, float(gradients.norm(dim=1).max()))
        divergences.append((gradients - gradients.mean(dim=0)).norm(dim=1))
        if before is not None and (moved := float((weights - before[0]).norm())):
            smoothness = max(smoothness, float((gradients - before[1]).norm(dim=1).max()) / moved)
        before = weights, gradients
    constants = Constants(
        smoothness,
        lipschitz,
        float(torch.stack(divergences).amax(dim=0).mean()),
        max(float(weights.norm()) for weights in path),
        1 / max(1e-30, *(float((weights - optimum).norm()) ** 2 for weights in path)),
        min(losses) - least,
    )
    return Estimate(constants, least, _looks_convex(objective, path))


def _minimise(objective: Objective, start: Tensor) -> Tensor:
    weights = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [weights], max_iter=_OPTIMUM_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        (loss := objective(weights)).backward()
        return loss

    optimizer.step(closure)
    return weights.detach()


def _looks_convex(objective: Objective, path: Sequence[Tensor]) -> bool:
    # Negating every weight gives a network much the same loss, but not the zero in between.
    ends = [(path[-1], -path[-1]), *list(pairwise(path))[:_CONVEXITY_PROBES]]
    for a, b in ends:
        values = torch.stack([objective(torch.lerp(a, b, t / 8)) for t in range(9)])
        if (values.diff(n=2) < -1e-4 * values.abs().max()).any():
            return False
    return True
