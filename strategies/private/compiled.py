"""The inner loop of `measuring`, for numba."""

import numpy as np
from numba import njit


@njit(nogil=True, cache=True)
def add(
    values: np.ndarray,
    places: np.ndarray,
    directions: np.ndarray,
    tables: np.ndarray,
    products: np.ndarray,
) -> None:
    """Add a share to its sketches' `tables`, and to its `products` with the directions."""
    for k in range(0, len(tables), 2):  # two at a time, so that their additions overlap
        one, other, here, there = tables[k], tables[k + 1], places[k], places[k + 1]
        for j in range(len(values)):
            value = values[j]
            one[here[j]] += value
            other[there[j]] += value
    for k in range(len(directions)):
        direction, total = directions[k], np.uint32(0)
        for j in range(len(values)):
            total = np.uint32(total + np.uint32(np.uint32(direction[j]) * values[j]))
        products[k] += total
