"""The directions as the server gets them: from blends where that is possible, else with noise."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from strategies.audit.divergence import require_finite
from strategies.audit.root import Root, RootTraining
from strategies.private.blends import Blends, can_blend
from strategies.private.keystream import Keystream, derived
from strategies.private.shares import rounded
from strategies.protocol.packets import RefusedError, digest
from strategies.rules.numerics.arithmetic import column_blocks, norm
from strategies.rules.numerics.kernels.threads import in_threads
from strategies.rules.updates import MOST_DIRECTIONS

LENGTH = 1 << 14
"""Of a direction in whole numbers, so that a product with an update does not wrap around."""

NOISE = 0.02
"""On each value, over the direction's length. It is also the error in an update's cosine."""


def hide_examples(root: RootTraining, secret: bytes) -> float:
    """Have `root` train what the server sees on blends. Returns the noise that is still needed."""
    if isinstance(root, Root) and can_blend(root.backend):
        blends = cache(lambda: Blends.of(root.backend, derived(secret, "blends")))
        root.disguise = lambda lesson: blends().in_place_of(lesson)
        return 0.0
    return NOISE


def in_whole_numbers(directions: Tensor, noise: float, secret: bytes) -> Tensor:
    """Each at the same length, in int16.

    A direction's noise follows from the direction. So asking for it again gives the same, and two
    that differ never share noise that would cancel.
    """
    if len(directions) > MOST_DIRECTIONS:
        raise RefusedError(f"the rule asks for over {MOST_DIRECTIONS} directions")
    whole = np.empty(require_finite(directions).shape, np.int16)

    def fill(k: int) -> None:
        direction = directions[k]
        if not noise:
            whole[k] = rounded(direction, LENGTH, derived(secret, "rounding", k))
            return
        draws = Keystream(derived(secret, "noise", digest({"direction": direction}, {})))
        factor = LENGTH / (float(norm(direction)) or 1)
        for block in column_blocks(direction[None]):
            values = direction[block].detach().cpu().float().numpy() * factor
            values += _normal_quantiles(noise * LENGTH).take(draws.words(len(values), "<u2"))
            whole[k, block] = np.rint(values, out=values)

    in_threads(fill, range(len(whole)))
    return torch.from_numpy(whole)


@cache
def _normal_quantiles(deviation: float) -> np.ndarray:
    """One for each value of two bytes."""
    return (deviation * torch.special.ndtri((torch.arange(1 << 16) + 0.5) / (1 << 16))).numpy()
