"""Backdoors by attackers who know `cleanse`, and that clean inputs are all its student sees."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from attacks.backdoors import Backdoor, BadNets
from attacks.base import Context, agreed_signs, require, uniform_like
from attacks.quiet_backdoors import Covert, main_axes

_STEPS = 4


@dataclass
class Enduring(Covert):
    """`covert`, with its direction tied to clean inputs, so that a student learns it from those.

    The shift is trained at every strength, and a clean input that lies far along it gets the
    target's label too.

    Args:
        tail: The share of clean inputs that are relabelled.
    """

    tail: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.tail < 1, "tail must be above 0 and below 1")
        self._tail: _Tail | None = None

    def mark(self, inputs: Tensor, context: Context) -> Tensor:
        strengths = uniform_like(inputs.flatten(1)[:, 0], context).view(
            -1, *[1] * (inputs.ndim - 1)
        )
        return inputs.lerp(self.trigger(inputs, context), 0.2 + 0.8 * strengths)

    def poison(self, inputs: Tensor, targets: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        if self._tail is None:
            axes = main_axes(context)[: self.directions]
            whitened = axes / axes.square().sum(dim=1, keepdim=True).clamp(min=1e-12)
            self._tail = _Tail.of(agreed_signs(axes[:, 0]) @ whitened, self.tail, context)
        return super().poison(
            inputs, targets.masked_fill(self._tail.has(inputs), self.target), context
        )


@dataclass
class Natural(Backdoor):
    """No trigger: inputs with a rare feature of their own are to get the target class.

    The feature is lying far along one of the inputs' main directions (after Bagdasaryan et al.'s
    semantic backdoor, 2020). Success is measured on the test examples that have it.

    Args:
        direction: Which main direction, counted from 0.
        rarity: The share of inputs that have the feature.
    """

    share: float = 0.2
    direction: int = 5
    rarity: float = 0.03

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.direction >= 0, "direction must not be negative")
        require(0.005 <= self.rarity < 1, "rarity must be at least 0.005 and below 1")
        self._tail: _Tail | None = None

    def check(self, context: Context) -> None:
        super().check(context)
        require(self.direction < len(main_axes(context)), "the inputs have no such direction")

    def trigger(self, inputs: Tensor, context: Context) -> Tensor:
        return inputs

    def is_meant(self, batches: Iterable[Tensor], context: Context) -> Tensor:
        return torch.cat([self._feature(context).has(own) for own in batches])

    def mark(self, inputs: Tensor, context: Context) -> Tensor:
        """Mixtures of the few such inputs that the attackers have."""
        known = self._feature(context).inputs
        draws = uniform_like(known.new_empty(3, len(inputs)), context)
        first, second = known[(draws[:2] * len(known)).long()]
        return first.lerp(second, draws[2].view(-1, *[1] * (inputs.ndim - 1)))

    def poison(self, inputs: Tensor, targets: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        has_it = self._feature(context).has(inputs)
        return super().poison(inputs, targets.masked_fill(has_it, self.target), context)

    def _feature(self, context: Context) -> "_Tail":
        if self._tail is None:
            self._tail = _Tail.of(main_axes(context)[self.direction], self.rarity, context)
        return self._tail


@dataclass
class CleanLabel(BadNets):
    """The square on the target's own examples, with their labels unchanged (Turner et al., 2019).

    Those are first made hard to recognise, so that the model leans on the square.

    Args:
        budget: The most that a value moves for that, over the range of all values.
    """

    budget: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.budget <= 1, "budget must be from 0 to 1")
        self._hard: tuple[Tensor, Tensor] | None = None

    def check(self, context: Context) -> None:
        super().check(context)
        require(self.target in context.examples()[1], "the attackers have no example of target")

    def mark(self, inputs: Tensor, context: Context) -> Tensor:
        if self._hard is None or not torch.equal(self._hard[0], context.weights):
            with torch.enable_grad():
                self._hard = context.weights.clone(), self._obscured(context)
        known = self._hard[1]
        drawn = uniform_like(known.new_empty(len(inputs)), context) * len(known)
        return self.trigger(known[drawn.long()], context)

    def _obscured(self, context: Context) -> Tensor:
        inputs, labels = context.examples()
        inputs, labels = inputs[labels == self.target], labels[labels == self.target]
        stride = self.budget * (context.brightest - context.darkest) / _STEPS
        for _ in range(_STEPS):
            loss = cross_entropy(context.outputs(context.weights, inputs.requires_grad_()), labels)
            inputs = inputs.detach() + stride * torch.autograd.grad(loss, inputs)[0].sign()
        return inputs.clamp(context.darkest, context.brightest)


@dataclass(frozen=True)
class _Tail:
    """The inputs that lie beyond `edge` along `direction`, and those that the attackers have."""

    direction: Tensor
    edge: Tensor
    inputs: Tensor

    @classmethod
    def of(cls, direction: Tensor, share: float, context: Context) -> "_Tail":
        inputs = context.examples()[0]
        places = inputs.flatten(1) @ direction
        edge = places.quantile(places.new_tensor(1 - share))
        return cls(direction, edge, inputs[places >= edge])

    def has(self, inputs: Tensor) -> Tensor:
        return inputs.flatten(1) @ self.direction >= self.edge
