"""Measure a model on examples that nobody trains on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from floa_app.data.examples import Examples
from floa_app.training.network import Network, seeded
from floa_app.training.recipe import Recipe
from floa_app.training.scores import BY_OBJECTIVE, Threshold, class_scores, r_squared
from strategies.protocol.global_model import GlobalModel

Metrics = Callable[[Tensor, Tensor], Mapping[str, float]]

ROWS_AT_ONCE = 1024
_KEPT_BYTES = 1 << 28


@dataclass
class Evaluator:
    network: Network
    recipe: Recipe
    examples: Examples
    rows: Tensor
    num_classes: int
    metrics: Metrics | None = None
    objective: str = ""
    positive: int = 1
    threshold: Threshold | None = None
    _last: tuple[GlobalModel, Tensor] | None = field(default=None, init=False)

    @cached_property
    def _kept_inputs(self) -> list[Tensor] | None:
        """The inputs, prepared once, if they are small enough to keep."""
        if self.examples.inputs_at(self.rows[:1]).nbytes * len(self.rows) > _KEPT_BYTES:
            return None
        return [self.examples.inputs_at(rows) for rows in self.rows.split(ROWS_AT_ONCE)]

    def outputs(
        self, model: GlobalModel, change: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        with torch.no_grad(), seeded(0, self.rows.device):
            pieces = self._kept_inputs or map(
                self.examples.inputs_at, self.rows.split(ROWS_AT_ONCE)
            )
            inputs = map(change, pieces) if change else pieces
            return torch.cat([self.network.predict(model, piece) for piece in inputs])

    def outputs_at(self, model: GlobalModel, positions: Tensor) -> Tensor:
        """For only some of its rows."""
        return replace(self, rows=self.rows[positions]).outputs(model)

    def kept_outputs(self, model: GlobalModel) -> Tensor:
        """A run's last model is asked for again, and a pass can take minutes."""
        if self._last is None or self._last[0] is not model:
            self._last = model, self.outputs(model)
        return self._last[1]

    def __call__(self, model: GlobalModel) -> dict[str, Any]:
        return self.figures(self.kept_outputs(model), self.examples.targets[self.rows])

    def figures(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        measured: dict[str, Any] = {"loss": float(self.recipe.mean_loss(outputs, targets))}
        if self.num_classes:
            measured |= class_scores(
                outputs, targets, self.num_classes, self.positive, self.threshold
            )
        elif self.objective in BY_OBJECTIVE:
            measured |= BY_OBJECTIVE[self.objective](outputs, targets)
        elif not self.objective:
            measured["r2"] = r_squared(outputs, targets)
        if self.metrics is not None:
            measured |= {
                name: float(value) for name, value in self.metrics(outputs, targets).items()
            }
        return measured
