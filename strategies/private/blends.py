"""Made-up examples, on which the auditor trains whatever the server is to see.

An update gives its examples away, and noise on it can be averaged out over the rounds. So the
randomness is in the examples, and is drawn once. Each blend is its class's mean, plus a random
mixture of how all the examples differ from their means, plus noise, of which a small class has
more. A server that rebuilds every blend exactly has a sample from about the root data's means
and covariances, and no example.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from strategies.audit.backend import Backend, Lesson
from strategies.audit.grouping import evenly_by_class
from strategies.private.keystream import Keystream

_MOST_BLENDS, _MOST_VALUES = 1024, 1 << 24
_MANY = 5  # examples, whose mean gives none of them away
_OWN_CLASS = 0.8  # of a mixture's variance, in a large class. The rest comes from all classes
_HALF = 20  # examples, with which a class has about half of that
_SHIFT = 5  # the noise on a class's mean, in what one example moves it by
_NOISE = 0.3  # of each input's deviation, so that the blends do not lie in the examples' span


def can_blend(backend: Backend) -> bool:
    """Whether the inputs are numbers, unlike tokens, and the targets classes or numbers."""
    has_plain_targets = bool(backend.num_classes) or backend.is_regression
    return has_plain_targets and backend.inputs(np.arange(1), 0).is_floating_point()


@dataclass(frozen=True)
class Blends:
    """Their inputs and targets, and for each root example the `position` of one of its class."""

    inputs: Tensor
    targets: Tensor
    positions: np.ndarray

    @classmethod
    def of(cls, backend: Backend, secret: bytes) -> "Blends":
        """Always the same ones for the same examples and secret."""
        labels, draws = backend.labels, Keystream(secret)
        rng = np.random.default_rng(draws.words(4))
        seed = int(rng.integers(2**62))
        most = min(_MOST_BLENDS, _MOST_VALUES // backend.inputs(np.arange(1), seed).numel())
        rows = evenly_by_class(labels, max(most, _MANY * len(np.unique(labels))), rng)
        inputs, targets = backend.inputs(rows, seed), backend.targets[rows]
        mixture = _mixture(labels[rows], draws).float().to(inputs.device)
        values = inputs.reshape(len(rows), -1).float()
        noise = _noise(labels[rows], values.shape[1], draws).to(values)
        values = mixture @ values + values.std(dim=0, correction=0) * noise
        if backend.is_regression:
            targets = torch.tensordot(mixture.to(targets), targets, dims=1)
        return cls(values.view(inputs.shape).to(inputs), targets, _positions(labels, rows))

    def in_place_of(self, lesson: Lesson) -> Lesson:
        """The same lesson, with blends of the same classes in place of each batch."""
        rng, own = np.random.default_rng(lesson.seed), self.positions[lesson.rows]

        def replaced(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            chosen = rng.choice(own, len(targets), replace=False)
            batch = self.inputs[chosen], self.targets[chosen]
            return lesson.relabel(*batch) if lesson.relabel else batch

        return lesson._replace(relabel=replaced)


def _mixture(labels: np.ndarray, draws: Keystream) -> Tensor:
    """The `(n, n)` matrix that turns examples into blends. Each row sums to 1."""
    count = len(labels)
    same = torch.from_numpy(labels[:, None] == labels).double()
    sizes = same.sum(dim=1, keepdim=True)
    means = same / sizes
    # A class of one or two examples would be its own mean, so it moves towards the others.
    centres = torch.lerp(means, means.new_tensor(1 / count), (1 - sizes / _MANY).clamp(min=0))
    own = _OWN_CLASS * (sizes - 1) / (sizes + _HALF)
    normal = draws.normal(count * count, torch.device("cpu")).view(count, count)
    factors = normal * (own * means + (1 - own) / count).sqrt()
    factors -= (sizes >= _MANY) * (means @ factors)  # so that mixing keeps a class's mean
    return centres + factors - factors @ centres


def _noise(labels: np.ndarray, width: int, draws: Keystream) -> Tensor:
    """For each blend and input, in that input's deviations. A part is common to a class."""
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    normal = draws.normal((len(labels) + len(sizes)) * width, torch.device("cpu")).view(-1, width)
    own, common = normal.split([len(labels), len(sizes)])
    shifts = torch.from_numpy(_SHIFT / sizes).clamp(max=1)[:, None] * common
    return _NOISE * own + shifts[classes]


def _positions(labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    found = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        own = np.flatnonzero(labels[rows] == label)
        found[labels == label] = np.resize(own, np.count_nonzero(labels == label))
    return found
