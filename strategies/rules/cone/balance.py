"""Under a softmax, what one class's weights gain the others lose: their mean is 0."""

from dataclasses import replace

import torch
from torch import Tensor

from strategies.rules.cone.view import View
from strategies.rules.layout import Layout
from strategies.rules.numerics.arithmetic import ratio

ROUNDING = 1e-3
"""The most imbalance that still counts as none."""


def imbalance(view: View) -> Tensor:
    """The share of each update's output layer that is common to all its rows."""
    if (layers := _output_rows(view.rows, view.layout)) is None:
        return torch.zeros_like(view.share)
    return _common_share(replace(view, rows=layers).mapped(Tensor.double))


def _common_share(rows: Tensor) -> Tensor:
    shared = rows.mean(dim=1, keepdim=True).expand_as(rows)
    return ratio(shared.norm(dim=(1, 2)), rows.norm(dim=(1, 2))).cpu()


def probes(references: Tensor, layout: Layout | None, count: int, draws: torch.Generator) -> Tensor:
    """Directions along which a masked update shows its imbalance, if training has none.

    An honest update's product with each is 0, so they tell the auditor nothing about it.
    """
    found = references.new_zeros(count, references.shape[1])
    rows, layers = _output_rows(found, layout), _output_rows(references, layout)
    if rows is None or layers is None or _common_share(layers.double()).max() > ROUNDING:
        return found[:0]
    rows += torch.randn(count, 1, rows.shape[2], generator=draws).to(rows)
    return found


def _output_rows(updates: Tensor, layout: Layout | None) -> Tensor | None:
    layers = layout.views(updates).values() if layout else []
    return next((layer for layer in reversed(list(layers)) if layer.ndim == 3), None)
