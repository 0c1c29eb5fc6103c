"""For each class, the smallest patch and the shortest shift that send clean images to it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from strategies.audit.subject import Subject

KINDS = ("patch", "shift")
CLASSES_AT_ONCE = 10

_STRIDE = 0.25
_GOAL = 0.8
_GROWTH = 1.1
_SMALLEST = 1e-4


@dataclass
class Triggers:
    """Trigger k turns an input x into (1 − cover[k]) x + paint[k]. A shift covers nothing."""

    target: Tensor
    kind: Tensor
    """Its position in `KINDS`."""
    size: Tensor
    """A patch's share of the pixels, or a shift's length over the images' spread."""
    cover: Tensor
    paint: Tensor

    @classmethod
    def blank(cls, subject: Subject, targets: Sequence[int], sizes: Tensor) -> "Triggers":
        """One of each kind for each target. `sizes` has one for each kind."""
        target = subject.targets.new_tensor(targets).repeat_interleave(len(KINDS))
        kind = torch.arange(len(target), device=target.device) % len(KINDS)
        paint = subject.inputs.new_zeros(len(target), *subject.inputs.shape[1:])
        return cls(target, kind, sizes.to(paint)[kind], paint.sum(dim=1, keepdim=True), paint)

    def __len__(self) -> int:
        return len(self.target)

    def __getitem__(self, chosen: Tensor) -> "Triggers":
        return Triggers(**{name: values[chosen] for name, values in vars(self).items()})

    def followed_by(self, others: "Triggers") -> "Triggers":
        """These triggers, and then the others."""
        pairs = zip(vars(self).values(), vars(others).values(), strict=True)
        return Triggers(*(torch.cat([first.to(second), second]) for first, second in pairs))

    def on(self, inputs: Tensor) -> Tensor:
        """`inputs` has a batch for each trigger."""
        return (1 - self.cover[:, None]) * inputs + self.paint[:, None]


def improve(
    triggers: Triggers, subject: Subject, batch: int, largest: Tensor, draws: torch.Generator
) -> Tensor:
    """A Frank-Wolfe step for each. One that works then shrinks, and the others grow.

    Returns the share of its batch on which each worked, among the examples of other classes.
    """
    rows = subject.draw(len(triggers) * batch, draws).view(len(triggers), batch)
    clean, goal = subject.inputs[rows], triggers.target[:, None].expand_as(rows)
    others = subject.targets[rows] != goal
    with torch.enable_grad():
        marked = triggers.on(clean).requires_grad_()
        outputs = subject.outputs(marked.flatten(0, 1))
        losses = cross_entropy(outputs, goal.flatten(), reduction="none")
        (gains,) = torch.autograd.grad(-(losses * others.flatten()).sum(), marked)
    hits = (outputs.argmax(dim=1).view_as(rows) == goal) & others
    success = hits.sum(dim=1) / others.sum(dim=1).clamp(min=1)
    size = triggers.size * torch.where(success < _GOAL, _GROWTH, 1 / _GROWTH)
    triggers.size = size.clamp(min=_SMALLEST).minimum(largest.to(size)[triggers.kind])
    cover, paint = _best(triggers, subject, clean, gains.nan_to_num(0, 0, 0))
    triggers.cover.lerp_(cover, _STRIDE)
    triggers.paint.lerp_(paint, _STRIDE)
    return success


def _best(
    triggers: Triggers, subject: Subject, clean: Tensor, gains: Tensor
) -> tuple[Tensor, Tensor]:
    """The cover and the paint of each trigger's size that gain most, if the model is linear."""
    each = (-1, 1, 1, 1)
    slope, is_patch = gains.sum(dim=1), (triggers.kind == 0).view(each)
    darkest, brightest = subject.inputs.aminmax()
    colours = torch.where(slope > 0, brightest, darkest)
    worth = (slope * colours - (gains * clean).sum(dim=1)).sum(dim=1, keepdim=True)
    ranks = worth.flatten(1).argsort(dim=1, descending=True).argsort(dim=1).view_as(worth)
    cover = (triggers.size.view(each) * worth[0].numel() - ranks).clamp(0, 1) * is_patch
    usual = subject.inputs.var(dim=0, correction=0).sum().sqrt()
    length = triggers.size * usual / slope.flatten(1).norm(dim=1).clamp(min=1e-30)
    return cover, torch.where(is_patch, cover * colours, length.view(each) * slope)
