"""Inner products, cosines and distances between all pairs of updates, in float64."""

from torch import Tensor

from strategies.rules.numerics.arithmetic import dots, norms, ratio
from strategies.rules.numerics.kernels import gram, tensor

_CANCELLATION = 1e-8
_STRIDE = 17  # a prime, so that it does not keep to a few columns of a layer


def pairwise_cosines(products: Tensor) -> Tensor:
    """From a Gram matrix. A zero vector has cosine 0 with everything."""
    lengths = products.diagonal().sqrt()
    return ratio(products, lengths[:, None] * lengths).clamp(-1, 1)


def close_products(rows: Tensor, first: int, least_cosine: float) -> Tensor:
    """The Gram matrix, in which pairs under `least_cosine` may have 0, bar the `first` rows'.

    Directions that are far apart in some of the columns are at least as far apart in all.
    """
    lengths = norms(rows)
    apart = _distances(ratio(gram(rows[:, ::_STRIDE]), lengths[:, None] * lengths))
    close = (apart <= 2 * (1 - least_cosine)).fill_diagonal_(False).any(dim=1).nonzero()[:, 0]
    products = lengths.square().diag()
    if len(close):
        products[close[:, None], close] = gram(rows[close])
    with_first = dots(rows, rows[:first].T)
    products[:, :first], products[:first] = with_first, with_first.T
    return products


def squared_distances(updates: Tensor) -> Tensor:
    """The `(n, n)` squared Euclidean distances, accurate for rows that are nearly equal too."""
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
