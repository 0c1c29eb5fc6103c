"""How the auditor divides its examples: by class, and among pretend devices."""

import numpy as np
from torch import Tensor

from strategies.rules.root_data import REGRESSION_GROUPS

_SIZES = (2, 6, 16, 40)
_CONCENTRATIONS = (0.1, 10.0)
_POPULATIONS = 1 / 3
_HELD_OUT = 0.25


def groups_of(targets: Tensor, count: int = REGRESSION_GROUPS) -> np.ndarray:
    """Each example's class; for a regression, the quantile in which its first target lies.

    For masks, that of their mean.
    """
    values = targets.cpu().numpy()
    if not targets.is_floating_point() and values.ndim == 1:
        return values
    rows = values.reshape(len(values), -1)
    first = rows[:, 0] if targets.is_floating_point() else rows.mean(axis=1)
    return np.searchsorted(np.quantile(first, np.arange(1, count) / count), first)


def class_groups(
    present: np.ndarray, missing: np.ndarray, most: int, rng: np.random.Generator
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """About `most` groups in all, of the classes that the root data has and of those it lacks.

    They are drawn afresh in each round, so that no two classes always share a group.
    """

    def split(classes: np.ndarray, count: int) -> list[np.ndarray]:
        return np.array_split(rng.permutation(classes), min(max(1, count), len(classes)))

    room = max(1, round(most * len(present) / (len(present) + len(missing))))
    return split(present, room), split(missing, most - room) if len(missing) else []


def held_out(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The positions of a quarter of the examples, for pretend devices. Each class keeps one."""
    order = rng.permutation(len(labels))
    spare = np.delete(order, np.unique(labels[order], return_index=True)[1])
    return spare[: int(_HELD_OUT * len(labels))]


def evenly_by_class(labels: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """The sorted positions of up to `size` examples, drawn from each class in turn."""
    order = rng.permutation(len(labels))
    return np.sort(order[np.argsort(turns(labels[order]), kind="stable")[:size]])


def turns(kinds: np.ndarray) -> np.ndarray:
    """For each item, how many of its kind come before it."""
    order = np.argsort(kinds, kind="stable")
    found = np.empty_like(order)
    found[order] = np.arange(len(kinds)) - np.searchsorted(kinds[order], kinds[order])
    return found


def pretend_devices(
    labels: np.ndarray, inputs: Tensor, count: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Each device's positions in `labels`. They vary as real ones do.

    A device has few examples or many. It has one class, or all, or a population of its own: the
    examples whose `inputs` are nearest to some example's.
    """
    classes, points = np.unique(labels, return_inverse=True)[1], inputs.reshape(len(inputs), -1)
    devices = []
    for size in np.resize(_SIZES, count):
        if rng.random() < _POPULATIONS:
            distances = (points.float() - points[rng.integers(len(points))]).norm(dim=1)
            devices.append(np.sort(distances.argsort(stable=True)[:size].cpu().numpy()))
        else:
            mixture = rng.dirichlet(np.full(classes.max() + 1, rng.choice(_CONCENTRATIONS)))
            chances = mixture[classes] / mixture[classes].sum()
            devices.append(np.unique(rng.choice(len(labels), size, p=chances)))
    return devices
