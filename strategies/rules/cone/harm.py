"""Whether a device's updates, taken together, push the model the wrong way.

One update near a minimum points either way, and so does that of a site with a population of its
own. So two witnesses are heard over the whole run, each with a value from −1 to 1:

- The **root data**: do the updates lie in the cone of the references, or in its mirror image?
- The **model's path**: did the model then move the way that the device asked? If the device's
  loss fell, it did, as far as that loss is convex. That holds for any population.

Both are heard for the whole model, and for its body without the output layer.
"""

from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.rules.cone.sketch import Sketch
from strategies.rules.cone.view import View
from strategies.rules.numerics.arithmetic import clipping_factors, ratio

_FEW_UPDATES = 3
_BACKED = 2  # times the root data's word against a device: the most that a masked path adds
_KEPT = 0.6  # of the recent sums, at each update


@dataclass(frozen=True)
class Leanings:
    """For each device, the two witnesses' sum for the worse part of the model: below 0 if it harms.

    Attributes:
        overall: Its k-th update counts 1/k. The first ones tell most, since later the model has
            learnt what the devices agree on, and each honest one pulls against some others.
        recent: Its last few updates count most.
        opposed: How far the root data alone opposes those last few, for the whole model.
        counts: How many it has sent.
    """

    overall: Tensor
    recent: Tensor
    opposed: Tensor
    counts: Tensor

    @property
    def harm(self) -> Tensor:
        """Above 0 for a device that harms. It is discounted while the updates are few."""
        return -self.overall * self.counts / (self.counts + _FEW_UPDATES)


def leanings(
    memory: MutableMapping[str, Tensor],
    devices: Sequence[int],
    view: View,
    weights: Tensor | None,
    sketch: Sketch,
) -> Leanings:
    """Add this round's updates to `memory`, and sum up. `weights` is the global model."""
    count, names = len(devices), [str(device) for device in devices]
    lengths = view.lengths[:count]
    scales = clipping_factors(lengths, view.bound)
    signal = ratio((view.lengths - 2 * view.blur).clamp(min=0), view.lengths)[:count, None]

    energies = (view.reaches[:count] * (lengths * scales)[:, None, None]).square()
    inside, outside = (energies * view.agreement[:, None]).unbind(dim=2)
    asked = _finite(view.mapped(sketch, count) * scales[:, None])
    model = _finite(sketch(weights[None])[0]) if weights is not None else 0 * asked[0]
    moves = _moves_since(memory, names, asked, model, sketch)
    # For each device, part and witness: a signed amount, and the most that it could be.
    now = torch.stack([signal * (inside - outside), inside + outside, signal * moves, moves.abs()])
    now = now.permute(1, 2, 0).unflatten(2, (2, 2))

    counts = _added(memory, "count", names, torch.ones_like(lengths))
    overall = _added(memory, "overall", names, now / counts[:, None, None, None])
    recent = _added(memory, "recent", names, now, _KEPT)
    trust = _trust_in_the_path(memory, view, model, sketch)
    by_root, by_path = ratio(*torch.stack([overall, recent]).unbind(dim=4)).unbind(dim=3)
    if view.is_projected:  # what is left of an update can point against the path by chance
        by_path = by_path.maximum(_BACKED * by_root.clamp(max=0))
    overall, recent = (by_root + trust * by_path).amin(dim=2)
    return Leanings(overall, recent, -by_root[1, :, 0], counts)


def _trust_in_the_path(
    memory: MutableMapping[str, Tensor], view: View, model: Tensor, sketch: Sketch
) -> Tensor:
    """For each part, from 0 to 1: how far the model has moved as the root data asked.

    Devices that had taken the model over would otherwise be proved right by its path.
    """
    usual = view.references.updates[view.references.known].mean(dim=0, keepdim=True)
    asked = _finite(sketch(usual))
    moves = _moves_since(memory, ["root"], asked, model, sketch)
    (sums,) = _added(memory, "overall", ["root"], torch.stack([moves, moves.abs()], dim=2))
    return (2 * ratio(*sums.T)).clamp(0, 1)


def _moves_since(
    memory: MutableMapping[str, Tensor],
    names: Sequence[str],
    asked: Tensor,
    model: Tensor,
    sketch: Sketch,
) -> Tensor:
    """For each name and part, its last update times the model's move since. Keep `asked` now."""
    earlier = torch.stack([memory.get(f"asked/{name}", 0 * asked[0]).cpu() for name in names])
    now, nothing = sketch.products(earlier, model), torch.zeros(sketch.parts, dtype=torch.float64)
    then = torch.stack([memory.get(f"anchor/{name}", nothing).cpu() for name in names])
    for name, own, anchor in zip(names, asked, sketch.products(asked, model), strict=True):
        memory[f"asked/{name}"], memory[f"anchor/{name}"] = own.clone(), anchor.clone()
    return now - then


def _added(
    memory: MutableMapping[str, Tensor],
    kind: str,
    names: Sequence[str],
    rows: Tensor,
    kept: float = 1,
) -> Tensor:
    """Each name's row, plus that share of what `memory` has for it, which the sum replaces."""
    keys, nothing = [f"{kind}/{name}" for name in names], 0 * rows[0]
    sums = rows + kept * torch.stack([memory.get(key, nothing).cpu() for key in keys])
    memory.update((key, row.clone()) for key, row in zip(keys, sums, strict=True))
    return sums


def _finite(sketches: Tensor) -> Tensor:
    return sketches.float().nan_to_num(0, 0, 0)
