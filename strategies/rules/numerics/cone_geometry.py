"""Projections on the cone of non-negative mixtures of the reference updates."""

import numpy as np
import torch
from torch import Tensor

_RIDGE = 1e-6  # references can be parallel, or zero


def cone_shares(between: Tensor, towards: Tensor) -> Tensor:
    """For each unit vector, the length of its projection on the cone: 1 inside, 0 facing away.

    `between` holds the cosines among g references, and `towards` the `(n, g)` cosines with them.
    """
    from scipy.optimize import nnls

    # With between = L·Lᵀ, the columns of Lᵀ are the references in g dimensions.
    lower = np.linalg.cholesky(between.numpy() + _RIDGE * np.eye(len(between)))
    targets = np.linalg.solve(lower, towards.numpy().T).T
    mixtures = np.stack([nnls(lower.T, target, maxiter=100 * len(lower))[0] for target in targets])
    return torch.from_numpy(np.linalg.norm(mixtures @ lower, axis=1)).clamp(max=1)
