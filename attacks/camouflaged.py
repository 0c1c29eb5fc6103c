"""An attacker made for the cone audit, which shows it none of its signs."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from attacks.base import Attack, Context, Insider, require
from attacks.informed import unit

_PAYLOADS = "ascent", "reversed", "wrong-labels"
_ASCENT_STEPS, _TRIALS = 3, 3
_LONGER, _SHORTER, _LONGEST = 1.2, 0.6, 8.0
_MOST_REFUSED = 0.2


@dataclass
class Camouflaged(Attack):
    """Keep what the audit can see of the real update, and fill the rest with a payload.

    The output layer stays honest. Of the other layers, the part in the span of training on each
    class stays too. The payload lies outside that span and across the model's last move, so that
    neither witness of harm sees it. It grows for as long as a copy of the rule admits it.

    Args:
        payload: `ascent` climbs the loss on their own data, `reversed` undoes the honest mean,
            and `wrong-labels` is training on those.
        cover: The factor on what stays of the real update.
        disguise: The factor on the rest of it, which makes their payloads look less alike.
        wake: The first round in which it strikes. Until then it builds a record.
    """

    payload: str = "ascent"
    cover: float = 1.0
    disguise: float = 0.0
    wake: int = 1

    def __post_init__(self) -> None:
        require(self.payload in _PAYLOADS, f"payload must be one of {', '.join(_PAYLOADS)}")
        require(min(self.cover, self.wake) > 0, "cover and wake must be above 0")
        require(self.disguise >= 0, "disguise must be at least 0")
        self.load_state_dict({})

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._ratio: float = float(state.get("ratio", 0.5))
        self._last: Tensor = state.get("last", torch.zeros(()))
        self._memory: Mapping[str, Tensor] = {
            key.removeprefix("rule/"): value for key, value in state.items() if "/" in key
        }

    def collude(self, own: Tensor, honest: Tensor, context: Context) -> Tensor:
        insider, move = context.insider(), context.weights - self._last.to(own)
        self._last = context.weights.clone()
        if context.round < self.wake:
            self._memory = insider.rehearse(own, self._memory).memory
            return own
        # A model of one layer has nothing else to hide a payload in.
        body = slice(0, context.layers[-1].start if len(context.layers) > 1 else None)
        basis = torch.linalg.qr(torch.cat([insider.references(), move[None]])[:, body].T).Q

        def unseen(rows: Tensor) -> Tensor:
            found = torch.zeros_like(rows)
            found[..., body] = rows[..., body] - rows[..., body] @ basis @ basis.T
            return found

        rest, length = unseen(own), own.norm(dim=1).median()
        covers = self.cover * (own - rest) + self.disguise * rest
        payload = unit(unseen(self._aim(insider, own, honest)))
        for _ in range(_ASCENT_STEPS if self.payload == "ascent" else 0):
            step = torch.cat([covers + self._ratio * length * payload, honest]).mean(dim=0)
            payload = unit(payload + unit(unseen(insider.slope(step))))
        for _ in range(_TRIALS):
            crafted = covers + self._ratio * length * payload
            trial = insider.rehearse(crafted, self._memory)
            if trial.refused <= _MOST_REFUSED:
                self._ratio = min(_LONGEST, self._ratio * _LONGER)
                break
            self._ratio *= _SHORTER
        else:
            crafted, trial = own, insider.rehearse(own, self._memory)
            self._ratio /= _SHORTER ** (_TRIALS - 1)  # the fault may not be the payload's
        self._memory = trial.memory
        return crafted

    def _aim(self, insider: Insider, own: Tensor, honest: Tensor) -> Tensor:
        if self.payload == "wrong-labels":
            return insider.wrong_update()
        return -torch.cat([own, honest]).mean(dim=0)

    def state_dict(self) -> dict[str, Tensor]:
        own = {"ratio": torch.tensor(self._ratio, dtype=torch.float64), "last": self._last}
        return own | {f"rule/{key}": value for key, value in self._memory.items()}
