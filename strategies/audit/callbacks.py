"""Root data that an app hides behind its own functions, so that no example is at hand."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from strategies.audit.backend import Tensors
from strategies.audit.divergence import require_finite
from strategies.audit.grouping import class_groups
from strategies.audit.root import RootTraining
from strategies.protocol.packets import RefusedError, prefixed
from strategies.rules import References
from strategies.rules.numerics.modes import without_cudnn

_RAISED = 0.5  # of the largest change to any output

Train = Callable[[Tensors, Any], Mapping[str, Tensor]]
TrainClasses = Callable[[Tensors, Any], Iterable[Mapping[str, Tensor]]]


@dataclass
class CallbackRoot(RootTraining):
    """The functions are those of `serve_auditor`. Each takes a state dict and `context`."""

    context: Any
    train: Train | None
    measure: Callable[[Tensors, Any], Tensor | float] | None
    train_classes: TrainClasses | None

    def loss(self, weights: Tensor, balanced: bool = False) -> Tensor:
        if self.measure is None:
            raise RefusedError("this rule needs the root loss: pass loss= to serve_auditor")
        state = replace(self.model, weights=weights).state_dict()
        # The model is out of sight, and may be recurrent.
        with without_cudnn() if weights.requires_grad else nullcontext():
            return weights.new_zeros(()) + self.measure(state, self.context)

    def references(self, most: int) -> References:
        found = self._once(f"references-{most}", partial(self._train_references, most))
        return References(found["updates"], found["examples"])

    def _train(self) -> Tensors:
        if self.train is None:
            raise RefusedError(
                "a private model's buffers come from the root data: pass model= and data="
            )
        state = self.train(self._state_at(self.model.weights), self.context)
        buffers = {name: state[name].detach().to("cpu", copy=True) for name in self.model.buffers}
        update = self.model.layout.flatten(state).cpu() - self.model.weights
        return {"updates": update[None], **prefixed("buffer", buffers)}

    def _train_references(self, most: int) -> Tensors:
        """A group's reference is the mean of its classes' updates, or of their stand-ins."""
        known = self._by_class(self.model.weights)
        weights, biases = self.model.layout.output_layer(known)
        rises = weights.sum(dim=2) if biases is None else biases
        # Training on one class raises that output, and lowers the others.
        raised = (rises > _RAISED * rises.abs().amax(dim=1, keepdim=True)).any(dim=0)
        is_short = len(known) < len(raised) < self.model.layout.size  # or it has no layers
        missing = (~raised).nonzero()[:, 0].tolist() if is_short else []
        classes, count = rises.argmax(dim=1).tolist(), len(known)
        batches = (missing[start : start + count] for start in range(0, len(missing), count))
        every = torch.cat([known, *(self._stand_ins(classes, own) for own in batches)])
        present, lacking = np.split(np.arange(len(every)), [count])
        groups, stand_ins = class_groups(present, lacking, most, self._rng("groups"))
        updates = torch.stack([every[own].mean(dim=0) for own in groups + stand_ins])
        examples = torch.tensor([torch.inf] * len(groups) + [0] * len(stand_ins))
        return {"updates": updates, "examples": examples}

    def _stand_ins(self, classes: list[int], missing: list[int]) -> Tensor:
        """The updates from giving the examples of `classes` the labels in `missing`.

        Training with two outputs swapped is training with those two labels swapped.
        """
        start, pairs = self.model.weights[None].clone(), list(zip(classes, missing, strict=False))
        self._swap_outputs(start, pairs)
        updates = self._by_class(start[0])[: len(missing)]
        self._swap_outputs(updates, pairs[::-1])
        return updates

    def _swap_outputs(self, rows: Tensor, pairs: list[tuple[int, int]]) -> None:
        parts = [part for part in self.model.layout.output_layer(rows) if part is not None]
        for part, (one, other) in product(parts, pairs):
            part[:, [one, other]] = part[:, [other, one]]

    def _by_class(self, start: Tensor) -> Tensor:
        if self.train_classes is None:
            raise RefusedError(
                "this rule needs training by class: pass train_classes= to serve_auditor"
            )
        states = self.train_classes(self._state_at(start), self.context)
        ends = torch.stack([self.model.layout.flatten(state).cpu() for state in states])
        return require_finite(ends - start)

    def _state_at(self, weights: Tensor) -> Tensors:
        """A copy, which the app's function may change."""
        state = replace(self.model, weights=weights).state_dict()
        return {name: tensor.clone() for name, tensor in state.items()}
