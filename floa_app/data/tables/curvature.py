"""Whether a small table's classes depend on its columns in a way that no linear model can learn.

Each site fits its own rows with and without a Gaussian kernel, and only the errors are compared.
"""

from collections.abc import Sequence

import numpy as np

_RIDGES = (0.3, 3.0, 30.0)
_SHARPNESSES = (1.0, 4.0)  # over the mean squared distance between rows
_MOST_ROWS = 500  # of a site
_LEAST_GAIN, _ERRORS = 0.2, 3.0


def is_curved(inputs: np.ndarray, classes: np.ndarray, sites: Sequence[np.ndarray]) -> bool:
    """Whether the kernel cuts the leave-one-out error rate by a fifth, and by 3 standard errors.

    `sites` has each site's rows of `inputs` and of `classes`.
    """
    targets = classes[:, None] == np.unique(classes)
    drawn = [
        np.random.default_rng(0).permutation(own)[:_MOST_ROWS] for own in sites if len(own) > 2
    ]
    if not drawn:
        return False
    errors = np.concatenate([_errors(inputs[rows], targets[rows]) for rows in drawn], axis=-1)
    straight, curved = (
        min(own.reshape(-1, errors.shape[-1]), key=np.sum) for own in (errors[:1], errors[1:])
    )
    gains = straight - curved
    noise = gains.std() / np.sqrt(len(gains))
    return bool(gains.mean() > max(_LEAST_GAIN * straight.mean(), _ERRORS * noise))


def _errors(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """1 for each row that gets a wrong class when it is left out, by the kernel and the ridge.

    Squared errors would favour the kernel wherever a straight line parts the classes sharply.
    """
    inputs = inputs.astype(float) - inputs.mean(axis=0)
    products = inputs @ inputs.T
    distances = products.diagonal() + products.diagonal()[:, None] - 2 * products
    bumps = [np.exp(-own * distances / max(distances.mean(), 1e-12)) for own in _SHARPNESSES]
    found = []
    for kernel in (products + 100, *(products + 100 + 10 * own for own in bumps)):  # 100: the bias
        values, vectors = np.linalg.eigh(kernel)
        inverses = ((vectors / (values + ridge)) @ vectors.T for ridge in _RIDGES)
        left_out = (targets - own @ targets / own.diagonal()[:, None] for own in inverses)
        found.append([own.argmax(axis=1) != targets.argmax(axis=1) for own in left_out])
    return np.array(found, float)
