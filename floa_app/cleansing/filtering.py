"""Keep a step to the directions in which clean inputs vary."""

import torch
from torch import Tensor

from strategies.audit.subject import Subject

_RIDGE = 0.3  # of the mean eigenvalue
_ROWS = 512


def filtered(step: Tensor, subject: Subject) -> Tensor:
    """Each dense layer's part times C(C + λI)⁻¹, where C is its inputs' second moment."""
    parts = subject.model.layout.views(step := step.clone())
    for name, rows in subject.layer_inputs(subject.inputs, subject.dense_layers(), _ROWS).items():
        rows = rows.double()
        products = rows @ rows.T
        ridge = (_RIDGE * products.trace() / rows.shape[1]).clamp(min=1e-30)
        products.diagonal().add_(ridge)
        # The same matrix as Xᵀ(XXᵀ + nλI)⁻¹X, which is small however wide the layer is.
        mixture = torch.linalg.solve_ex(products, rows @ parts[name].double().T).result
        parts[name].copy_(mixture.T @ rows)
    return step
