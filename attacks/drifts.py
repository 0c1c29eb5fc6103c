"""Attacks that push the same way in every round, so that small harm adds up."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from attacks.base import Attack, Context, agreed_signs, require
from attacks.informed import beside, unit

_REVIEW_EVERY = 50
_SHRINK = 0.7
_LEAST_FACTOR = 0.5
_ONE_IN_A_HUNDRED = 2.326  # of a standard normal


@dataclass
class Drift(Attack):
    """Each real update carries the same vector of random signs.

    Args:
        ratio: That vector's length, over the real update's.
    """

    ratio: float = 0.7

    def __post_init__(self) -> None:
        require(self.ratio > 0, "ratio must be above 0")

    def corrupt(self, update: Tensor, context: Context) -> Tensor:
        return beside(update, agreed_signs(update), self.ratio)


@dataclass
class PoisonedFL(Attack):
    """Fixed signs, with sizes learnt from the global model's steps (Xie, Fang and Gong, 2025)."""

    factor: float = 8.0
    """The first length, over that of the last step. It shrinks while the model does not follow."""

    def __post_init__(self) -> None:
        require(self.factor > 0, "factor must be above 0")
        self._state: dict[str, Tensor] = {}

    def collude(self, own: Tensor, honest: Tensor, context: Context) -> Tensor:
        weights, signs = context.weights, agreed_signs(context.weights)
        state = {name: tensor.to(weights) for name, tensor in self._state.items()} or {
            "weights": weights - own.mean(dim=0),  # no step has been seen yet
            "sent": torch.zeros_like(weights),
            "reviewed": weights,
            "review": weights.new_tensor(context.round + _REVIEW_EVERY),
            "factor": weights.new_tensor(self.factor),
        }
        if context.round >= state["review"]:
            if not _follows(weights - state["reviewed"], signs):
                least = min(_LEAST_FACTOR, self.factor)
                state["factor"] = (_SHRINK * state["factor"]).clamp(min=least)
            state |= {"reviewed": weights, "review": state["review"] + _REVIEW_EVERY}
        step = weights - state["weights"]
        sizes = unit((step - step.norm() * unit(state["sent"])).abs())
        sent = state["factor"] * step.norm() * sizes * signs
        self._state = state | {"weights": weights, "sent": sent}
        return sent

    def state_dict(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self._state.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._state = dict(state)


def _follows(moved: Tensor, signs: Tensor) -> bool:
    """Whether more signs agree than chance explains."""
    return float((moved.sign() * signs).sum()) > _ONE_IN_A_HUNDRED * len(signs) ** 0.5
