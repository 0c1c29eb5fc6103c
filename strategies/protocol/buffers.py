"""Buffers such as BatchNorm's statistics, which stay out of the rules' cosines and norms."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

Buffers = Mapping[str, Tensor]

_TOLERANCE = 3.0
_FARTHEST = 30.0
_FARTHEST_COUNTER = 1e6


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


def held_to_peers(
    old: Buffers, offered: Sequence[Buffers], chosen: Buffers
) -> tuple[Buffers, set[int]]:
    """`chosen`, checked where no auditor does it; and the positions of the offers left out.

    A rule sees no buffers, and may give one device all the weight. So a chosen buffer that is
    over three times as far from all offers' median as most offers are gives way to that median.
    Two offers have no majority to ask, and then a buffer's move in one round is bounded.
    """
    if len(offered) < 3:
        return {name: _bounded(buffer, old[name]) for name, buffer in chosen.items()}, set()
    checked, far = dict(chosen), set()
    for name, buffer in chosen.items():
        values = torch.stack([buffers[name] for buffers in offered])
        middle = values.sort(dim=0).values[(len(offered) - 1) // 2]
        if torch.equal(buffer, middle):
            continue
        distances = _distances(values, middle)
        limit = _TOLERANCE * distances.sort().values[len(offered) // 2]
        if _distances(buffer[None], middle) > limit:
            checked[name] = middle
            far |= set((distances > limit).nonzero()[:, 0].tolist())
    return checked, far


def plausible_buffers(
    old: Buffers, root: Buffers, offered: Sequence[Buffers], trusted: Tensor
) -> list[bool]:
    """Whose buffers the auditor accepts, given its own after training on the root data.

    Without this, a majority could send good updates beside ruinous statistics. A device passes
    if it is at most three times as far from the auditor as the nearest trusted device. One that
    is trusted alone is held to the nearest of all, since it would be its own measure.
    """
    trusted = trusted.cpu()
    passes = torch.ones(len(offered), dtype=torch.bool)
    distances = torch.zeros(len(offered), dtype=torch.float64)
    if not trusted.any():
        return passes.tolist()
    for name, own in root.items():
        apart = _distances(torch.stack([buffers[name] for buffers in offered]), own)
        if own.is_floating_point():
            distances = distances.maximum(apart)
        else:  # a constant, or a counter, which depends on how much data a device has
            passes &= apart <= (0 if torch.equal(own, old[name]) else _FARTHEST_COUNTER)
    nearest = float((distances[trusted] if trusted.sum() > 1 else distances).min())
    return (passes & (distances <= min(_TOLERANCE * nearest, _FARTHEST))).tolist()


def _distances(buffers: Tensor, reference: Tensor) -> Tensor:
    """Relative to the reference's size, so that no layer hides behind a larger one."""
    differences = torch.where(buffers == reference, 0, buffers.double() - reference.double())
    size = reference.double().nan_to_num(0, 0, 0).norm() + 1e-2 * reference.numel() ** 0.5
    lengths = differences.reshape(len(buffers), reference.numel()).norm(dim=1)
    return (lengths / size).nan_to_num(0, torch.inf).cpu()


def _bounded(buffer: Tensor, old: Tensor) -> Tensor:
    # Statistics start at 0 or 1, so a move is measured against no less than that.
    limit = _FARTHEST if buffer.is_floating_point() else _FARTHEST_COUNTER
    start = old.double()
    room = limit * start.abs().nan_to_num(0, 0, 0).clamp(min=1)
    bounded = buffer.double().clamp(start - room, start + room)
    return torch.where(bounded == buffer.double(), buffer, bounded.to(buffer.dtype))
