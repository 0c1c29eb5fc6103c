"""Measure a model on examples that nobody trains on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from floa_app.data.examples import Examples
from floa_app.training.network import Network, seeded
from floa_app.training.recipe import Recipe
from strategies.protocol.global_model import GlobalModel

Metrics = Callable[[Tensor, Tensor], Mapping[str, float]]

_ROWS_AT_ONCE = 1024
_KEPT_BYTES = 1 << 28


@dataclass
class Evaluator:
    network: Network
    recipe: Recipe
    examples: Examples
    rows: Tensor
    num_classes: int
    metrics: Metrics | None = None

    @cached_property
    def _kept_inputs(self) -> list[Tensor] | None:
        """The inputs, prepared once, if they are small enough to keep."""
        if self.examples.inputs_at(self.rows[:1]).nbytes * len(self.rows) > _KEPT_BYTES:
            return None
        return [self.examples.inputs_at(rows) for rows in self.rows.split(_ROWS_AT_ONCE)]

    def outputs(
        self, model: GlobalModel, change: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        with torch.no_grad(), seeded(0, self.rows.device):
            pieces = self._kept_inputs or map(
                self.examples.inputs_at, self.rows.split(_ROWS_AT_ONCE)
            )
            inputs = map(change, pieces) if change else pieces
            return torch.cat([self.network.predict(model, piece) for piece in inputs])

    def __call__(self, model: GlobalModel) -> dict[str, Any]:
        outputs, targets = self.outputs(model), self.examples.targets[self.rows]
        measured: dict[str, Any] = {"loss": float(self.recipe.mean_loss(outputs, targets))}
        if self.num_classes:
            measured |= _accuracies(predicted_classes(outputs), targets, self.num_classes)
        else:
            measured["r2"] = _r_squared(outputs, targets)
        if self.metrics is not None:
            measured |= {
                name: float(value) for name, value in self.metrics(outputs, targets).items()
            }
        return measured


def predicted_classes(outputs: Tensor) -> Tensor:
    """The largest output's class; a lone output is the logit of class 1."""
    outputs = outputs.reshape(len(outputs), -1)
    return outputs.argmax(dim=1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0).long()


def _accuracies(predicted: Tensor, targets: Tensor, num_classes: int) -> dict[str, Any]:
    right = torch.bincount(targets[predicted == targets], minlength=num_classes).tolist()
    total = torch.bincount(targets, minlength=num_classes).tolist()
    by_class = [round(100 * r / t, 2) if t else None for r, t in zip(right, total, strict=True)]
    return {"accuracy": 100 * sum(right) / len(targets), "class-accuracy": by_class}


def _r_squared(outputs: Tensor, targets: Tensor) -> float:
    """The mean over the targets of 1 - squared error / variance."""
    wanted = targets.double().reshape(len(targets), -1)
    error = (outputs.double().reshape(wanted.shape) - wanted).square().mean(dim=0)
    return float((1 - error / wanted.var(dim=0, correction=0)).mean())
