"""FL-OA's Equation 4, for tensors and arrays alike."""

from typing import TypeVar

import numpy as np
from torch import Tensor

EPSILON = 1e-8

Values = TypeVar("Values", Tensor, np.ndarray)


def importance(update: Values, median: Values) -> Values:
    """Each value's magnitude, plus its excess over the median magnitude as a share of that."""
    magnitude = abs(update)
    return magnitude + (magnitude - median) / (median + EPSILON)
