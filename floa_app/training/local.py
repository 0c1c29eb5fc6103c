"""What a trainer works with, and what it is."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from floa_app.training.batches import Batch
from floa_app.training.network import Network
from floa_app.training.recipe import Recipe
from strategies.protocol.global_model import GlobalModel


class LocalTraining:
    """One round of a group of n devices. Every tensor has a row for each device.

    Attributes:
        start: The `(d,)` global weights. Do not change them.
        weights: The devices' `(n, d)` weights, at first copies of `start`.
        batches: One batch for each local step.
        learning_rate: This round's, after decay.
    """

    def __init__(
        self,
        network: Network,
        recipe: Recipe,
        model: GlobalModel,
        round_: int,
        batches: Iterator[Batch],
        saved: list[Mapping[str, Tensor]],
        frozen: Mapping[int, Tensor],
        gradients: Callable[[Tensor, Mapping[str, Tensor], Batch], Tensor] | None = None,
    ) -> None:
        self.start = model.weights
        self.weights = model.weights.repeat(len(saved), 1)
        self.batches = batches
        self.learning_rate = recipe.rate(round_)
        self.buffers = {name: buffer.clone() for name, buffer in model.buffers.items()}
        self.states: dict[str, Tensor] = {}
        self._network, self._recipe, self._saved = network, recipe, saved
        self._frozen = frozen
        self._gradients = gradients or partial(network.gradients, recipe=recipe)
        self._last_batch: Batch | None = None
        self._step: Callable[[Tensor], None] | None = None
        if recipe.optimizer is not None:
            self._step = self._optimizer_step(recipe.optimizer)

    def state(self, name: str) -> Tensor:
        """An `(n, d)` tensor that lasts across rounds, at first zero. Change it in place."""
        if name not in self.states:
            self.states[name] = torch.zeros_like(self.weights)
            for row, saved in zip(self.states[name], self._saved, strict=True):
                if name in saved:
                    row.copy_(saved[name])
        return self.states[name]

    def gradient(self, weights: Tensor, batch: Batch) -> Tensor:
        """The loss's gradient at `weights`, clipped and with weight decay, as a new tensor."""
        buffers = self.buffers
        if batch is self._last_batch:  # BatchNorm counts each batch once
            buffers = {name: buffer.clone() for name, buffer in buffers.items()}
        self._last_batch = batch
        gradient = self._gradients(weights, buffers, batch)
        if limit := self._recipe.clip_norm:
            gradient.mul_((limit / gradient.norm(dim=1, keepdim=True)).clamp_(max=1))
        if decay := self._recipe.weight_decay:
            gradient.add_(weights, alpha=decay)
        return gradient

    def descend(self, direction: Tensor) -> None:
        """Move `weights` against `direction`: an SGD step, or one of the task's optimiser."""
        for row, mask in self._frozen.items():
            direction[row].masked_fill_(mask, 0)
        if self._step is None:
            self.weights.sub_(direction, alpha=self.learning_rate)
        else:
            self._step(direction)

    def _optimizer_step(
        self, make: Callable[..., torch.optim.Optimizer]
    ) -> Callable[[Tensor], None]:
        views = self._network.layout.views
        parameters = list(views(self.weights[0]).values())
        optimizer = make(parameters, lr=self.learning_rate)

        def step(direction: Tensor) -> None:
            for parameter, gradient in zip(parameters, views(direction[0]).values(), strict=True):
                parameter.grad = gradient
            optimizer.step()

        return step


class Trainer:
    """A local training algorithm. Options are the constructor's arguments."""

    corrects_drift = False
    """Whether the server adds the pooled correction to each step."""

    forgets = 0.0
    """The share of its correction that a device drops each time, which the server follows."""

    coordinatewise = False
    """Whether it treats all weights alike, and leaves alone those that never get a gradient.

    If so, it may be given only the others, in any order, and be called in several threads.
    """

    gradients_per_batch = 1
    """How often it asks for a batch's gradient. With `privacy-epsilon`, more need more noise."""

    def train(self, local: LocalTraining) -> Tensor:
        """Return the devices' `(n, d)` updates."""
        raise NotImplementedError(f"{type(self).__name__} does not implement train")

    def caution(self, learning_rate: float) -> str:
        """A warning to show before the run, if these options are unwise."""
        return ""
