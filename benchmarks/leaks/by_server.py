"""The server's attack: root examples from the directions of a whole run.

A dense layer's row changes by its inputs, each times a number, and its bias by those numbers. So
where one example outweighs the rest in a unit, the row's change over the bias's is that example.
Against noise, the attack keeps a direction's strongest singular vectors, averages a class's
directions over rounds, and projects them on the few dimensions that all those rounds share.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from strategies.rules.layout import Layout

_RANKS = (1, 2, 4, 8)
_WINDOWS = (1, 5, 25, 100)
_SHARED_RANKS = (4, 10, 25)


def guesses(directions: Sequence[Tensor], layout: Layout, inputs: int) -> Iterator[Tensor]:
    """Batches of guesses at the model's inputs, from each round's `(g, d)` directions."""
    for layers in _by_class(directions, layout, inputs):
        shared = torch.linalg.svd(layers.flatten(0, 1), full_matrices=False).Vh
        for window in _WINDOWS:
            means = torch.stack([own.mean(dim=0) for own in layers.split(window)])
            left, values, right = torch.linalg.svd(means, full_matrices=False)
            yield _divided(means)
            for rank in _RANKS:
                yield _divided((left * values[:, None])[..., :rank] @ right[:, :rank])
            for rank in _SHARED_RANKS:
                yield _divided(means @ shared[:rank].T @ shared[:rank])


def _by_class(directions: Sequence[Tensor], layout: Layout, inputs: int) -> Iterator[Tensor]:
    """For each class, its first layer in every round, with the bias as the last column.

    A direction raises the output bias of its class. With two classes the last ones are mislabelled.
    """
    found = defaultdict(list)
    for round_ in directions:
        views = list(layout.views(round_).values())
        weights, biases = next(
            pair for pair in pairwise(views) if pair[0].shape == (*pair[1].shape, inputs)
        )
        layers, classes = torch.cat([weights, biases[..., None]], dim=2), views[-1].shape[1]
        for place, (layer, label) in enumerate(zip(layers, views[-1].argmax(dim=1), strict=True)):
            found[int(label), place >= classes].append(layer)
    return map(torch.stack, found.values())


def _divided(layers: Tensor) -> Tensor:
    rows = layers.flatten(0, 1)
    rows = rows[rows[:, -1] != 0]
    return rows[:, :-1] / rows[:, -1:]
