"""Inner products, cosines and distances between all pairs of updates, in float64."""

from torch import Tensor

from strategies.rules.numerics.arithmetic import ratio
from strategies.rules.numerics.kernels import gram, tensor

_CANCELLATION = 1e-8


def pairwise_cosines(products: Tensor) -> Tensor:
    """From a Gram matrix. A zero vector has cosine 0 with everything."""
    lengths = products.diagonal().sqrt()
    return ratio(products, lengths[:, None] * lengths).clamp(-1, 1)


def squared_distances(updates: Tensor) -> Tensor:
    products = gram(updates)
    distances = _distances(products)
    # ‖a‖² + ‖b‖² − 2⟨a, b⟩ loses its digits when a ≈ b: measure such rows again, from one of them.
    close = distances < _CANCELLATION * products.diagonal()[:, None]
    close.fill_diagonal_(False)
    while close.any():
        first = int(close.any(dim=1).nonzero()[0])
        close[first, first] = True
        rows = close[first].nonzero()[:, 0]
        distances[rows[:, None], rows] = _distances(tensor.gram(updates, rows, updates[first]))
        close[rows[:, None], rows] = False
    return distances


def _distances(products: Tensor) -> Tensor:
    squares = products.diagonal()
    return (squares[:, None] + squares - 2 * products).clamp(min=0)
