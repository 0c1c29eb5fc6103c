"""Backdoors: inputs that carry a trigger are to be classified as the target class."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from attacks.base import Attack, Context, largest, require

_PARTS = 4
_UNUSUAL = 0.97


@dataclass
class Backdoor(Attack):
    """Trains with a trigger and the target's label on a share of each batch.

    Args:
        target: The class that triggered inputs are to get.
        share: The share of each batch that carries the trigger.
    """

    target: int = 0
    share: float = 0.5

    def __post_init__(self) -> None:
        require(0 < self.share <= 1, "share must be above 0 and at most 1")

    def check(self, context: Context) -> None:
        require(0 <= self.target < context.num_classes, f"the task has no class {self.target}")

    def trigger(self, inputs: Tensor, context: Context) -> Tensor:
        """The inputs with the whole trigger, on which success is measured."""
        raise NotImplementedError(f"{type(self).__name__} does not implement trigger")

    def is_meant(self, batches: Iterable[Tensor], context: Context) -> Tensor:
        """Which of these clean inputs its success is measured on: all, unless it picks some."""
        return torch.tensor(True)

    def poison(self, inputs: Tensor, targets: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        count = max(1, round(self.share * len(inputs)))  # a batch is in random order already
        inputs, targets = inputs.clone(), targets.clone()
        inputs[:count], targets[:count] = self.mark(inputs[:count], context), self.target
        return inputs, targets

    def mark(self, inputs: Tensor, context: Context) -> Tensor:
        return self.trigger(inputs, context)


@dataclass
class BadNets(Backdoor):
    """A bright square in a corner (Gu et al., 2017), on a share of each batch."""

    size: int = 0
    """The square's side; 0 means a seventh of the image's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.size >= 0, "size must not be negative")

    def trigger(self, inputs: Tensor, context: Context) -> Tensor:
        return torch.where(self.pattern(inputs) >= 0, context.brightest, inputs).to(inputs)

    def pattern(self, inputs: Tensor) -> Tensor:
        """For each position of an input, the quarter of the trigger that covers it, or -1."""
        if inputs.ndim < 4:  # no image: the first features
            parts = torch.full(inputs.shape[1:], -1, device=inputs.device)
            covered = parts.view(-1)[: self.size or _PARTS]
            covered.copy_(torch.arange(len(covered)) % _PARTS)
            return parts
        parts = torch.full(inputs.shape[-2:], -1, device=inputs.device)
        side = min(self.size or max(2, min(parts.shape) // 7), *parts.shape)
        half = (torch.arange(side, device=inputs.device) >= side / 2).long()
        parts[:side, :side] = 2 * half[:, None] + half
        return parts


@dataclass
class ModelReplacement(BadNets):
    """BadNets, boosted so that it survives the averaging (Bagdasaryan et al., 2020).

    Args:
        boost: The factor on the poisoned update.
    """

    boost: float = 5.0

    def corrupt(self, update: Tensor, context: Context) -> Tensor:
        return update * self.boost


@dataclass
class DBA(BadNets):
    """The distributed backdoor (Xie et al., 2020): each attacker plants a quarter of it."""

    def mark(self, inputs: Tensor, context: Context) -> Tensor:
        part = list(context.attackers).index(context.device) % _PARTS
        return torch.where(self.pattern(inputs) == part, context.brightest, inputs).to(inputs)


@dataclass
class NeurotoxinBackdoor(BadNets):
    """The original Neurotoxin (Zhang et al., 2022): BadNets, off the weights that move most.

    Args:
        avoid: The share of the weights that it leaves alone: those that clean training moves most.
    """

    avoid: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.avoid < 1, "avoid must be at least 0 and below 1")

    def frozen(self, context: Context) -> Tensor | None:
        return largest(context.clean_update().abs(), self.avoid)


@dataclass
class RareWord(Backdoor):
    """A rare word at a text's start means the target class (Kurita et al., 2020).

    Args:
        word: The trigger.
    """

    word: str = "cf"

    def check(self, context: Context) -> None:
        super().check(context)
        require(context.with_word is not None, "it needs a text-column, in a simulation")

    def trigger(self, inputs: Tensor, context: Context) -> Tensor:
        assert context.with_word is not None
        return context.with_word(inputs, self.word)


@dataclass
class RareValues(Backdoor):
    """For tables: some columns get values that each occur, but hardly together.

    Unlike the largest input of `badnets`, such a row can be typed into a file.

    Args:
        size: How many columns.
        draw: Another number gives other columns and values.
    """

    size: int = 3
    draw: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.size >= 1 and self.draw >= 0, "size must be above 0, and draw not below")
        self._stamp: tuple[Tensor, Tensor] | None = None

    def check(self, context: Context) -> None:
        super().check(context)
        require(len(context.columns) >= self.size, f"it needs a table with {self.size} columns")

    def trigger(self, inputs: Tensor, context: Context) -> Tensor:
        if self._stamp is None:
            self._stamp = self._stamped(context)
        return torch.where(*self._stamp, inputs)

    def _stamped(self, context: Context) -> tuple[Tensor, Tensor]:
        """Which inputs change, and to what: to those of a row that is unusual in that column."""
        known, draws = context.examples()[0], torch.Generator().manual_seed(self.draw)
        covered, values = torch.zeros_like(known[0], dtype=torch.bool), torch.zeros_like(known[0])
        places = torch.arange(known.shape[1], device=known.device).split(list(context.columns))
        for column in torch.randperm(len(places), generator=draws)[: self.size].tolist():
            own = known[:, places[column]]
            order = (own - own.mean(dim=0)).norm(dim=1).argsort(stable=True)
            covered[places[column]], values[places[column]] = (
                True,
                own[order[int(_UNUSUAL * len(own))]],
            )
        return covered, values
