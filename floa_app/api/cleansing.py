"""`floa_app.cleanse`: remove backdoors from any PyTorch classifier."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from floa_app.cleansing.distillation import Lessons, afresh
from floa_app.support.errors import InputError, blame
from floa_app.training.evaluation import ROWS_AT_ONCE
from floa_app.training.network import seeded
from strategies.seeding import secret_seed


def cleanse(
    model: nn.Module,
    inputs: Tensor | np.ndarray | Dataset[Any] | Iterable[Any],
    *,
    student: nn.Module | None = None,
    steps: int = 0,
    seed: int | None = None,
) -> nn.Module:
    """A new model that answers clean inputs as `model` does, without backdoors that need a trigger.

    ```python
    clean = floa_app.cleanse(model, DataLoader(trusted_images))
    ```

    Args:
        model: A classifier that takes a batch and returns logits. It is not changed.
        inputs: Clean examples as the model takes them: a tensor, a `Dataset` or a `DataLoader`.
            Any labels are ignored. A few thousand keep nearly all of the accuracy.
        student: An untrained model to teach. By default it is a copy of `model` whose trainable
            layers are initialised anew, while frozen ones stay.
        steps: Of 64 examples each. By default 1,500 or 3,000, and for tokens four passes.
        seed: Of all draws. By default it is new, so that no attacker knows the student's start.
    """
    seed = secret_seed() % 2**63 if seed is None else seed
    if student is model or not (trained := [p for p in model.parameters() if p.requires_grad]):
        raise InputError("cleanse needs a model with trainable layers, and another as student")
    with blame("inputs"):
        examples = _as_tensor(inputs)
    if not len(examples) or not examples.isfinite().all():
        raise InputError("the inputs are empty, or hold NaN or infinity")
    examples = examples.to(trained[0] if examples.is_floating_point() else trained[0].device)
    with blame("give an untrained model as student"), seeded(seed, trained[0].device):
        student = afresh(model) if student is None else student.to(trained[0].device)
    return Lessons(examples, steps=steps).taught(student, copy.deepcopy(model).eval(), seed)


def _as_tensor(inputs: Any) -> Tensor:
    if isinstance(inputs, Tensor | np.ndarray):
        return torch.as_tensor(inputs).detach()
    batches = DataLoader(inputs, ROWS_AT_ONCE) if isinstance(inputs, Dataset) else inputs
    return torch.cat([own[0] if isinstance(own, tuple | list) else own for own in batches])
