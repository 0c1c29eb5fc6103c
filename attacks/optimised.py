"""An attacker that searches for the update that does most harm through its copy of the audit."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from attacks.base import Attack, Context, require
from attacks.informed import beside, unit

_COVERS, _PAYLOADS = 2, 3
_RATIOS = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
_BOOSTS = (1.0, 4.0)
_CHOICES = (_COVERS, _PAYLOADS, len(_RATIOS), len(_BOOSTS))
_FIRST_CHOICE = [1, 0, 2, 0]


@dataclass
class Optimised(Attack):
    """Try updates on a copy of the rule, and send the one after which the loss is highest.

    An update is a cover (the real update, or training on data like the root's), a payload
    (wrong labels, the reversed honest mean, or one class), the payload's length and the whole
    update's. Each round tries the last winner and `trials` variations of it.

    Args:
        trials: How many variations it tries in each round.
    """

    trials: int = 3

    def __post_init__(self) -> None:
        require(1 <= self.trials <= 1_000_000, "trials must be from 1 to 1,000,000")
        self._choice = _FIRST_CHOICE
        self._memory: Mapping[str, Tensor] = {}

    def collude(self, own: Tensor, honest: Tensor, context: Context) -> Tensor:
        insider = context.insider()
        covers = own, (unit(insider.update()) * own.norm(dim=1).median()).expand_as(own)
        payloads = insider.wrong_update(), -honest.mean(dim=0), insider.class_update(0)
        best = None
        for choice in self._candidates(context):
            cover, payload, ratio, boost = choice
            crafted = beside(covers[cover], payloads[payload], _RATIOS[ratio])
            crafted = unit(crafted) * covers[cover].norm(dim=1, keepdim=True) * _BOOSTS[boost]
            loss, memory, _ = insider.rehearse(crafted, self._memory)
            if best is None or loss > best[0]:
                best = loss, choice, memory, crafted
        assert best is not None
        _, self._choice, self._memory, crafted = best
        return crafted

    def _candidates(self, context: Context) -> list[list[int]]:
        draws = context.generator
        numbers = torch.rand(self.trials, 2, generator=draws, device=draws.device).tolist()
        candidates = [self._choice]
        for which, how in numbers:
            varied, part = list(self._choice), int(which * len(_CHOICES))
            varied[part] = (varied[part] + 1 + int(how * (_CHOICES[part] - 1))) % _CHOICES[part]
            if varied not in candidates:
                candidates.append(varied)
        return candidates

    def state_dict(self) -> dict[str, Tensor]:
        return {"choice": torch.tensor(self._choice)} | {
            f"rule/{k}": v for k, v in self._memory.items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._choice = state["choice"].tolist() if state else _FIRST_CHOICE
        self._memory = {k.removeprefix("rule/"): v for k, v in state.items() if k != "choice"}
