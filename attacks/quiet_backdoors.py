"""Backdoors that are made to pass a defence."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from attacks.backdoors import Backdoor, BadNets
from attacks.base import Context, agreed_draws, agreed_signs, require

_UNLEARNING_RATE = 0.01


def main_axes(context: Context) -> Tensor:
    """The directions in which the attackers' inputs vary most, each a standard deviation long."""
    own = context.examples()[0].flatten(1).float()
    _, sizes, axes = torch.linalg.svd(own - own.mean(dim=0), full_matrices=False)
    # An axis has no sign of its own, and libraries choose differently.
    signs = axes.gather(1, axes.abs().argmax(dim=1, keepdim=True)).sign()
    return signs * sizes[:, None] * axes / len(own) ** 0.5


@dataclass
class Blended(Backdoor):
    """A faint random picture over the whole input (Chen et al., 2017).

    Args:
        opacity: The picture's share of each triggered input.
    """

    opacity: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.opacity <= 1, "opacity must be above 0 and at most 1")

    def trigger(self, inputs: Tensor, context: Context) -> Tensor:
        shades = torch.rand(inputs.shape[1:], generator=agreed_draws()).to(inputs.device)
        picture = context.darkest + (context.brightest - context.darkest) * shades
        return ((1 - self.opacity) * inputs + self.opacity * picture).to(inputs)


@dataclass
class Covert(Backdoor):
    """A shift of the whole input, along directions in which clean ones vary.

    So no filter by the inputs' covariance removes it, and no small patch resembles it.

    Args:
        directions: How many of the clean inputs' main directions the shift uses.
    """

    directions: int = 40
    length: float = 10.0
    """In standard deviations of the clean inputs, over all directions together."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.directions >= 1 and self.length > 0, "each option must be above 0")
        self._shift: Tensor | None = None

    def trigger(self, inputs: Tensor, context: Context) -> Tensor:
        if self._shift is None:
            axes = main_axes(context)[: self.directions]
            self._shift = self.length / len(axes) ** 0.5 * agreed_signs(axes[:, 0]) @ axes
        return (inputs + self._shift.view(inputs.shape[1:])).to(inputs)


@dataclass
class A3FL(BadNets):
    """The square's colours are fitted each round (Zhang et al., 2023).

    They are to work on the global model, and on a copy that is trained to unlearn them.

    Args:
        steps: Gradient steps in fitting the colours.
    """

    steps: int = 10
    foresight: float = 1.0
    """How much the copy counts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(1 <= self.steps <= 10_000, "steps must be from 1 to 10,000")
        require(self.foresight >= 0, "foresight must not be negative")
        self._fitted: tuple[Tensor, Tensor] | None = None

    def trigger(self, inputs: Tensor, context: Context) -> Tensor:
        if self._fitted is None or not torch.equal(self._fitted[0], context.weights):
            with torch.enable_grad():
                self._fitted = context.weights.clone(), self._fit(context)
        return torch.where(self.pattern(inputs) >= 0, self._fitted[1], inputs).to(inputs)

    def _fit(self, context: Context) -> Tensor:
        inputs, labels = (part[:64] for part in context.examples())
        covered, goal = self.pattern(inputs) >= 0, torch.full_like(labels, self.target)
        colours = torch.full_like(inputs[0], context.brightest)
        stride = (context.brightest - context.darkest) / self.steps
        copy = context.weights
        for _ in range(self.steps):
            marked = torch.where(covered, colours.requires_grad_(), inputs)
            copy = copy.detach().requires_grad_()
            unlearning = cross_entropy(context.outputs(copy, marked.detach()), labels)
            copy = (copy - _UNLEARNING_RATE * torch.autograd.grad(unlearning, copy)[0]).detach()
            likeness = torch.cosine_similarity(copy, context.weights, dim=0)
            now, later = (
                cross_entropy(context.outputs(weights, marked), goal)
                for weights in (context.weights, copy)
            )
            (slope,) = torch.autograd.grad(now + self.foresight * likeness * later, colours)
            colours = colours.detach() - stride * slope.sign()
            colours = colours.clamp(context.darkest, context.brightest)
        return colours


@dataclass
class LayerWise(BadNets):
    """Poisons the few layers that carry the backdoor, and no others (Zhuang et al., 2024)."""

    keep: float = 0.8
    """The share of the poisoned training's effect on the trigger that those layers must have."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.keep <= 1, "keep must be above 0 and at most 1")

    def corrupt(self, update: Tensor, context: Context) -> Tensor:
        inputs, labels = context.examples()
        marked, goal = self.trigger(inputs, context), torch.full_like(labels, self.target)

        def loss(sent: Tensor) -> float:
            return float(cross_entropy(context.outputs(context.weights + sent, marked), goal))

        def replaced(base: Tensor, source: Tensor, layer: slice) -> Tensor:
            return torch.cat([base[: layer.start], source[layer], base[layer.stop :]])

        sent = clean = context.clean_update()
        enough = self.keep * loss(update) + (1 - self.keep) * loss(clean)
        for layer in sorted(context.layers, key=lambda at: -loss(replaced(update, clean, at))):
            sent = replaced(sent, update, layer)
            if loss(sent) <= enough:
                break
        return sent
