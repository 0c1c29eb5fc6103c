"""The evidence against one device: Page's sequential test on its odd updates."""

import math
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.findings import Finding
from strategies.rules.cone.clues import Clues
from strategies.rules.cone.signs import SIGNS

HONEST_RATE = 0.05
"""If at most this share of a device's updates are odd, and each by a chance of its own, ..."""
UPDATES_PER_FALSE_ALARM = 1000
"""... then on average at least so many pass before it is suspected."""

_BAD_RATE = 0.6
_FOR_ODD = math.log(_BAD_RATE / HONEST_RATE)
_FOR_USUAL = math.log((1 - _BAD_RATE) / (1 - HONEST_RATE))
_ENOUGH = math.log(UPDATES_PER_FALSE_ALARM)
_MOST = 2 * _ENOUGH  # so that a device which is mended is cleared in 17 updates
_FEWEST_UPDATES = 3
_ENOUGH_COVERAGE = 0.9


@dataclass(frozen=True)
class Evidence:
    """What the auditor remembers of one device: counts of its updates, and the test's statistic."""

    updates: float = 0
    odd: float = 0
    remainders: float = 0
    """Their sum."""
    weight: float = 0
    """The logarithm of how much likelier its recent updates are from a bad device."""
    suspect: float = 0
    since: float = 0
    """The round in which the evidence that stands against it began."""
    by_sign: tuple[float, ...] = (0,) * len(SIGNS)

    @classmethod
    def of(cls, stored: Tensor | None) -> "Evidence":
        """The inverse of `stored`. None is a device that has sent nothing yet."""
        if stored is None:
            return cls()
        updates, odd, remainders, weight, suspect, since, *by_sign = stored.tolist()
        return cls(updates, odd, remainders, weight, suspect, since, tuple(by_sign))

    def stored(self) -> Tensor:
        """The numbers as one tensor, for the rule's memory."""
        *numbers, by_sign = vars(self).values()
        return torch.tensor([*numbers, *by_sign], dtype=torch.float64)

    def after(self, signs: list[bool], remainder: float, round_: int) -> "Evidence":
        """With one more update, which showed these signs."""
        weight = min(max(0, self.weight + (_FOR_ODD if any(signs) else _FOR_USUAL)), _MOST)
        return Evidence(
            self.updates + 1,
            self.odd + any(signs),
            self.remainders + remainder,
            weight,
            weight >= _ENOUGH or (self.suspect and weight > 0),
            self.since if self.weight else round_,
            tuple(count + shown for count, shown in zip(self.by_sign, signs, strict=True)),
        )

    def finding(self, coverage: float) -> Finding:
        """What the evidence allows to conclude, where the root data has this `coverage`."""
        of_all = f"of its {self.updates:.0f} updates"
        count, sign = max(zip(self.by_sign, SIGNS, strict=True), key=lambda pair: pair[0])
        since = f", since round {self.since:.0f}" if self.since else ""
        against = f"{count:.0f} {of_all} {sign.words}{since}"
        if self.suspect:
            return Finding("suspect", against)
        if self.weight > _FOR_ODD:
            return Finding("unclear", f"{against}, too few to be sure")
        if self.updates - self.odd < _FEWEST_UPDATES:
            return Finding("unclear", "it has sent too few updates to tell")
        usual = f"{self.updates - self.odd:.0f} {of_all} gave no evidence against it"
        if coverage < _ENOUGH_COVERAGE:
            return Finding(
                "unclear", f"{usual}, but the auditor has too few examples of some classes"
            )
        return Finding("ok", usual)


def gather(
    memory: MutableMapping[str, Tensor],
    devices: Sequence[int],
    against: Tensor,
    clues: Clues,
    round_: int,
) -> tuple[list[Evidence], list[Finding]]:
    """Add to `memory` the signs that count `against` each device, and conclude."""
    cases, findings, view = [], [], clues.view
    for row, (device, signs) in enumerate(zip(devices, against.tolist(), strict=True)):
        case = Evidence.of(memory.get(f"case/{device}"))
        cases.append(case := case.after(signs, float(view.remainder[row]), round_))
        memory[f"case/{device}"] = case.stored()
        if case.weight:
            labels = clues.about_labels(device, row, any(signs))
        else:
            labels = ""
            clues.forget_labels(device)
        columns, (kind, why) = clues.about_columns(device, row), case.finding(view.coverage)
        words = (
            why,
            labels if case.suspect else "",
            columns if case.updates >= _FEWEST_UPDATES else "",
        )
        findings.append(Finding(kind, "; ".join(filter(None, words))))
    return cases, findings
