"""What an attack can do, and what it knows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

_AGREED_SEED = 1_000_003


class Trial(NamedTuple):
    """What a copy of the rule did with the colluders' updates."""

    loss: float
    """On their data, after its step."""
    memory: Mapping[str, Tensor]
    """The copy's new one."""
    refused: float
    """The share of those updates that got no weight."""


class Insider(Protocol):
    """What colluders have who know the defence. Their data is like the root data, but not it."""

    def update(self) -> Tensor:
        """Honest training on their data, as the auditor trains on its own."""

    def wrong_update(self) -> Tensor:
        """Training on their data with flipped labels, or negated regression targets."""

    def class_update(self, label: int) -> Tensor:
        """Training on one class of their data."""

    def references(self) -> Tensor:
        """Training on each class of their data, or on up to twenty groups, as `(g, d)` rows."""

    def slope(self, step: Tensor) -> Tensor:
        """The gradient of the loss on their data, after the model has taken this `(d,)` step."""

    def rehearse(self, crafted: Tensor, memory: Mapping[str, Tensor]) -> Trial:
        """Run a copy of the rule with that memory, as if they sent the `(m, d)` updates."""


def _unavailable(*_: object) -> NoReturn:
    raise ValueError("this attack needs data, which its Context does not have")


@dataclass(frozen=True)
class Context:
    """What an attacker knows. Draw from `generator` alone, so that a seed repeats a run."""

    generator: torch.Generator
    weights: Tensor
    """The `(d,)` global model."""
    round: int = 1
    device: int = 0
    attackers: Sequence[int] = (0,)
    """All the federation's attackers, sorted."""
    num_classes: int = 0
    """0 for a regression."""
    brightest: float = 1.0
    """The largest input value, which is what a trigger is painted in."""
    clean_update: Callable[[], Tensor] = _unavailable
    """The update that this device would send if it were honest."""
    insider: Callable[[], Insider] = _unavailable
    """For `collude` only."""
    darkest: float = 0.0
    """The smallest input value."""
    examples: Callable[[], tuple[Tensor, Tensor]] = _unavailable
    """Up to 256 inputs and targets from the attackers' data, the same in every round."""
    outputs: Callable[[Tensor, Tensor], Tensor] = _unavailable
    """The model's differentiable outputs, for `(d,)` weights and a batch of inputs."""
    layers: Sequence[slice] = ()
    """Where each layer lies in the weights."""
    with_word: Callable[[Tensor, str], Tensor] | None = None
    """For texts: a batch of inputs, had their texts begun with that word."""
    objective: str = ""
    """Such as `survival` or `mask`, if the targets are neither classes nor a regression's."""
    columns: Sequence[int] = ()
    """For a table, each column's number of inputs."""


class Attack:
    """Override any of the methods. Options are the constructor's arguments."""

    colludes: ClassVar[bool] = False
    ignores_update: ClassVar[bool] = False
    """Whether `corrupt` uses only the update's shape, so that the device need not train."""

    def __init_subclass__(cls) -> None:
        cls.ignores_update = vars(cls).get("ignores_update", False)  # a subclass may use it
        cls.colludes = cls.collude is not Attack.collude

    def check(self, context: Context) -> None:
        """Raise `ValueError`, before training starts, if the attack does not fit the task."""

    def poison(self, inputs: Tensor, targets: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Change a batch before the device trains on it."""
        return inputs, targets

    def frozen(self, context: Context) -> Tensor | None:
        """A `(d,)` mask of weights that the device's training leaves alone."""
        return None

    def corrupt(self, update: Tensor, context: Context) -> Tensor:
        """Change the `(d,)` update before the device sends it."""
        return update

    def collude(self, own: Tensor, honest: Tensor, context: Context) -> Tensor:
        """Replace the attackers' `(m, d)` updates, knowing the honest ones. Simulation only.

        Return one update for each attacker, or one `(d,)` update for all to send.
        """
        return own

    def state_dict(self) -> dict[str, Tensor]:
        """What `collude` remembers across rounds."""
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` gave. An empty state is that of a new attack."""


def require(condition: bool, message: str) -> None:
    """Check an option."""
    if not condition:
        raise ValueError(message)


def noise_like(values: Tensor, context: Context) -> Tensor:
    """Standard normal noise of the same shape, type and device."""
    draws = context.generator
    return torch.randn(values.shape, generator=draws, device=draws.device).to(values)


def uniform_like(values: Tensor, context: Context) -> Tensor:
    """Uniform draws from [0, 1), of the same shape and on the same device."""
    draws = context.generator
    return torch.rand(values.shape, generator=draws, device=draws.device).to(values.device)


def agreed_draws() -> torch.Generator:
    """The same on every device and in every round, as if the attackers had met beforehand."""
    return torch.Generator().manual_seed(_AGREED_SEED)


def agreed_signs(like: Tensor) -> Tensor:
    """Random signs of this shape, which are the same for all attackers in every round."""
    return (2 * torch.randint(2, like.shape, generator=agreed_draws()) - 1).to(like)


def largest(values: Tensor, share: float) -> Tensor:
    """A mask of exactly round(share · d) of the largest values."""
    chosen = values.topk(round(share * len(values)), sorted=False).indices
    return torch.zeros_like(values, dtype=torch.bool).index_fill_(0, chosen, True)


def squared_distances(rows: Tensor, others: Tensor) -> Tensor:
    """Between each of `rows` and each of `others`, in float64."""
    return torch.cdist(
        rows.double(), others.double(), compute_mode="donot_use_mm_for_euclid_dist"
    ).square()
