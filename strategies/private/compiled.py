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
    for k in range(len(tables)):
        table, own = tables[k], places[k]
        for j in range(len(values)):
            table[own[j]] += values[j]
    for k in range(len(directions)):
        direction, total = directions[k], np.uint32(0)
        for j in range(len(values)):
            total = np.uint32(total + np.uint32(np.uint32(direction[j]) * values[j]))
        products[k] += total
