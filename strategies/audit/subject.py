"""A model under examination, and the clean examples that it is examined with."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.func import functional_call

from strategies.protocol.global_model import GlobalModel

_EXAMPLES_AT_ONCE = 128


class Runner(Protocol):
    """A module that can run at any weights."""

    module: nn.Module

    def predict(self, model: GlobalModel, inputs: Tensor) -> Tensor:
        """The outputs in evaluation mode, differentiable by the model's weights."""


def run_module(module: nn.Module, model: GlobalModel, inputs: Tensor) -> Tensor:
    """The module's own forward pass in evaluation mode, at the model's weights."""
    state = model.state_dict()
    # A whole state dict lists a tied weight under each of its names, and tying would refuse it.
    is_whole = module.state_dict().keys() <= state.keys()
    return functional_call(module.eval(), state, (inputs,), tie_weights=not is_whole)


@dataclass(frozen=True)
class Subject:
    """A model with clean examples.

    Attributes:
        network: What runs the model.
        model: The weights and buffers to run it at.
        inputs: The examples' inputs.
        targets: Their targets.
        num_classes: 0 for a regression.
    """

    network: Runner
    model: GlobalModel
    inputs: Tensor
    targets: Tensor
    num_classes: int

    @property
    def has_images_and_classes(self) -> bool:
        """Whether it classifies images. Only then is a small change that decides the output odd."""
        return self.num_classes > 1 and self.inputs.ndim == 4 and self.inputs.is_floating_point()

    def outputs(self, inputs: Tensor) -> Tensor:
        """A row for each input, with a logit for each class even if the model has only one."""
        outputs = self.network.predict(self.model, inputs).reshape(len(inputs), -1)
        is_lone_logit = self.num_classes and outputs.shape[1] == 1
        return torch.cat([0 * outputs, outputs], dim=1) if is_lone_logit else outputs

    def at(self, weights: Tensor) -> "Subject":
        """The same, with other `(d,)` weights."""
        return replace(self, model=replace(self.model, weights=weights))

    def draw(self, count: int, draws: torch.Generator) -> Tensor:
        """The positions of `count` examples, drawn with replacement."""
        return torch.randint(len(self.inputs), (count,), generator=draws).to(self.inputs.device)

    def dense_layers(self) -> dict[str, nn.Linear]:
        """Those that are trained, by the name of their weight."""
        named = (
            (f"{name}.weight".removeprefix("."), layer)
            for name, layer in self.network.module.named_modules()
            if isinstance(layer, nn.Linear) and layer.weight.requires_grad
        )
        return {name: layer for name, layer in named if name in self.model.layout.names}

    def layer_inputs(
        self, inputs: Tensor, names: Collection[str], most: int | None = None
    ) -> dict[str, Tensor]:
        """For each named dense layer that the model calls, the rows that it gets, in their order.

        With `most`, a random sample of up to about so many.
        """
        layers, pieces = self.dense_layers(), inputs.split(_EXAMPLES_AT_ONCE)
        seen: dict[str, list[Tensor]] = {}
        draws = torch.Generator().manual_seed(0)

        def note(name: str, layer: nn.Module, given: tuple[Tensor, ...]) -> None:
            rows = given[0].reshape(-1, given[0].shape[-1])
            if most is not None:
                chosen = torch.randperm(len(rows), generator=draws)[: -(-most // len(pieces))]
                rows = rows[chosen.to(rows.device)]
            seen.setdefault(name, []).append(rows)

        with ExitStack() as hooks, torch.no_grad():
            for name in names:
                hooks.enter_context(layers[name].register_forward_pre_hook(partial(note, name)))
            for piece in pieces:
                run_module(self.network.module, self.model, piece)
        return {name: torch.cat(rows) for name, rows in seen.items()}
