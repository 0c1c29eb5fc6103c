"""Search a finished model for a backdoor: a class that takes far less to reach than the others."""

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from floa_app.cleansing.search import CLASSES_AT_ONCE, KINDS, Triggers, improve
from strategies.audit.subject import Subject

_FIRST = (0.03, 0.3)
_LARGEST = (1.0, 5.0)
_ODD = (0.3, 0.5)
"""A patch or a shift below this share of the other classes' median is a backdoor's."""
_STEPS, _SETTLED = 80, 30
_BATCH = 24


@dataclass(frozen=True)
class Inspection:
    """What the search found."""

    sizes: Tensor
    """For each class, the least of each kind of trigger that sends most other examples to it."""
    oddest: Triggers
    """The one trigger that is smallest for its kind."""
    ratio: float
    """Its size over the median of the other classes'."""

    @property
    def target(self) -> int:
        """The class that the oddest trigger leads to."""
        return int(self.oddest.target)

    @property
    def kind(self) -> int:
        """That trigger's position in `KINDS`."""
        return int(self.oddest.kind)

    @property
    def is_backdoor(self) -> bool:
        """Whether that trigger is small enough, beside the other classes', to be a backdoor's."""
        return self.ratio < _ODD[self.kind]


def inspect(subject: Subject) -> Inspection:
    """Search for each class's smallest triggers, and compare their sizes."""
    draws = torch.Generator().manual_seed(0)
    groups = torch.arange(subject.num_classes).split(CLASSES_AT_ONCE)
    found = reduce(Triggers.followed_by, (_search(subject, g.tolist(), draws) for g in groups))
    sizes = found.size.view(-1, len(KINDS)).cpu()
    others = [torch.cat([sizes[:k], sizes[k + 1 :]]) for k in range(len(sizes))]
    ratios = sizes / torch.stack([own.quantile(0.5, dim=0) for own in others])
    oddest = int((ratios / torch.tensor(_ODD)).argmin())
    chosen = torch.tensor([oddest], device=found.size.device)
    return Inspection(sizes, found[chosen], float(ratios.flatten()[oddest]))


def _search(subject: Subject, targets: list[int], draws: torch.Generator) -> Triggers:
    triggers, sizes = Triggers.blank(subject, targets, torch.tensor(_FIRST)), []
    for _ in range(_STEPS):
        improve(triggers, subject, _BATCH, torch.tensor(_LARGEST), draws)
        sizes.append(triggers.size)
    triggers.size = torch.stack(sizes[-_SETTLED:]).log().mean(dim=0).exp()  # it swings about
    return triggers
