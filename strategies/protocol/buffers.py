"""Buffers such as BatchNorm's statistics, which stay out of the rules' cosines and norms."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

Buffers = Mapping[str, Tensor]

_TOLERANCE = 3.0
_FARTHEST = 30.0


def combine_buffers(old: Buffers, offered: Sequence[Buffers], weights: Tensor) -> Buffers:
    """The weighted median of each entry.

    It is a value that some device sent, so it keeps its type and is never an extrapolation.
    """
    if not old or not weights.any():
        return old
    combined = {}
    for name in old:
        ordered, order = torch.stack([buffers[name] for buffers in offered]).sort(dim=0)
        mass = weights.to(order.device)[order].cumsum(dim=0)
        middle = (mass < mass[-1] / 2).sum(dim=0, keepdim=True)
        combined[name] = ordered.gather(0, middle)[0]
    return combined


def plausible_buffers(root: Buffers, offered: Sequence[Buffers], trusted: Tensor) -> list[bool]:
    """Whose buffers the auditor accepts, given its own after training on the root data.

    Without this, a majority could send good updates beside ruinous statistics. A device passes
    if it is at most three times as far from the auditor as the nearest trusted device.
    """
    names = [name for name, buffer in root.items() if buffer.is_floating_point()]
    if not names or not trusted.any():
        return [True] * len(offered)
    distances = torch.tensor(
        [max(_distance(buffers[name], root[name]) for name in names) for buffers in offered]
    )
    limit = min(_TOLERANCE * float(distances[trusted.cpu()].min()), _FARTHEST)
    return (distances <= limit).tolist()


def _distance(buffer: Tensor, reference: Tensor) -> float:
    """Relative to the reference's size, so that no layer hides behind a larger one."""
    difference = torch.where(buffer == reference, 0, buffer.double() - reference)
    size = reference.double().nan_to_num(0, 0, 0).norm() + 1e-2 * reference.numel() ** 0.5
    return float((difference.norm() / size).nan_to_num(0, torch.inf))
