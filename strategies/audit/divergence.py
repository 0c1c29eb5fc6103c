"""Tell a model that has diverged from an auditor that is lost."""

import torch
from torch import Tensor

from strategies.protocol.admission import LARGEST_SQUARE
from strategies.rules import CannotAggregateError

DIVERGED = "training on the root data diverged"


class DivergedError(CannotAggregateError):
    """The auditor's own training went beyond float32. Its text is always `DIVERGED`."""


def require_finite(updates: Tensor) -> Tensor:
    """The auditor's `(d,)` or `(g, d)` updates, if admission would take a device's like them."""
    if not all(float(row @ row) < LARGEST_SQUARE for row in torch.atleast_2d(updates)):
        raise DivergedError(DIVERGED)
    return updates
