"""What the global model makes of a sample of the root data in which all classes count the same."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from strategies.audit.backend import Backend
from strategies.audit.batching import InBatches
from strategies.audit.subject import Subject
from strategies.protocol.global_model import GlobalModel

_SPANNING_EXAMPLES = 96


@dataclass(frozen=True)
class BalancedSample:
    """The `rows` of a backend's examples, and the global model. `seed` is for their transforms."""

    backend: Backend
    model: GlobalModel
    rows: np.ndarray
    seed: int

    def loss(self, weights: Tensor) -> Tensor:
        """The differentiable mean over the classes of their mean loss, at `(d,)` weights."""
        backend, subject = self.backend, self._subject.at(weights)
        outputs, targets = self._in_batches.predict(subject.model, subject.inputs), subject.targets
        if not backend.num_classes:
            return backend.loss(outputs, targets)
        if backend.example_losses:
            return backend.example_losses(outputs, targets) @ self._shares
        classes = self._labels.unique()[:, None] == self._labels
        return torch.stack([backend.loss(outputs[own], targets[own]) for own in classes]).mean()

    @property
    def usual_error(self) -> float:
        """In a regression, the root of the mean squared error."""
        targets = self._subject.targets.reshape(len(self.rows), -1)
        with torch.no_grad():
            outputs = self._subject.outputs(self._subject.inputs)
        if outputs.shape != targets.shape:
            return 0.0
        return float((outputs - targets).square().mean().sqrt().nan_to_num(0, 0, 0))

    def largest_layer(self, positions: np.ndarray) -> tuple[str, Tensor] | None:
        """The largest dense layer's name, and its inputs for the first of these examples."""
        if not (dense := self._subject.dense_layers()):
            return None
        name = max(dense, key=lambda own: dense[own].weight.numel())
        inputs = self._subject.inputs[positions[:_SPANNING_EXAMPLES]]
        return next(iter(self._subject.layer_inputs(inputs, [name], len(inputs)).items()), None)

    def class_means(self) -> tuple[str, Tensor] | None:
        """The name of the dense layer that gives the logits, and each class's mean inputs to it."""
        count, dense = self.backend.num_classes, self._subject.dense_layers()
        names = [name for name, layer in dense.items() if layer.out_features == count][-1:]
        if count <= 2 or not names:
            return None
        inputs = self._subject.layer_inputs(self._subject.inputs, names).get(names[0])
        if inputs is None or len(inputs) != len(self.rows) or not inputs.isfinite().all():
            return None
        members = (self._labels[:, None] == torch.arange(count, device=inputs.device)).to(inputs)
        return names[0], members.T @ inputs / members.sum(dim=0).clamp(min=1)[:, None]

    def table(self) -> Tensor | None:
        """The inputs, if they are those of the backend's named columns."""
        inputs, width = self._subject.inputs, sum(self.backend.names.columns.values())
        return inputs if inputs.shape[1:] == (width,) else None

    @cached_property
    def _subject(self) -> Subject:
        backend = self.backend
        inputs, targets = backend.inputs(self.rows, self.seed), backend.targets[self.rows]
        return Subject(backend.network, self.model, inputs, targets, backend.num_classes)

    @cached_property
    def _in_batches(self) -> InBatches:
        return InBatches(self.backend.network, self.model, self._subject.inputs)

    @cached_property
    def _labels(self) -> Tensor:
        return torch.from_numpy(self.backend.labels[self.rows]).long().to(self.model.weights.device)

    @cached_property
    def _shares(self) -> Tensor:
        """Each example's share of a mean in which the classes count the same."""
        shares = 1 / self._labels.bincount()[self._labels].to(self.model.weights)
        return shares / shares.sum()
