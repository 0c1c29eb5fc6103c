"""Server steps that treat the rule's step as a gradient, as Flower's strategies of these names."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.rules.limits import BelowOne, Count, NonNegative, Options, Positive, Whole
from strategies.server_steps import About, ServerStep, State

_LAST_RATE = 0.05


def _recall(state: State, name: str, like: Tensor) -> Tensor:
    return state[name].to(like) if name in state else torch.zeros_like(like)


@dataclass(frozen=True)
class Unchanged:
    """The step as it is."""

    def __call__(self, step: Tensor, about: About, state: State) -> tuple[Tensor, State]:
        return step, {}


@dataclass(frozen=True)
class FedAvgM(Options):
    """v ← β·v + step, and the model moves by v (Hsu et al., 2019).

    Args:
        beta: The share of the velocity that lasts from one round to the next.
    """

    beta: BelowOne = 0.9

    def __call__(self, step: Tensor, about: About, state: State) -> tuple[Tensor, State]:
        velocity = step.add(_recall(state, "velocity", step), alpha=self.beta)
        return velocity, {"velocity": velocity}


@dataclass(frozen=True)
class FedYogi(Options):
    """η·m / (√v + τ), where v moves towards the squared step additively (Reddi et al., 2021).

    Args:
        eta: The server's learning rate, η.
        beta1: The decay of m, the running mean of the steps.
        beta2: How slowly v follows the squared step.
        tau: The floor τ under the divisor. A smaller one adapts more to each weight.
    """

    eta: Positive = 0.01
    beta1: BelowOne = 0.9
    beta2: BelowOne = 0.99
    tau: Positive = 0.001

    def __call__(self, step: Tensor, about: About, state: State) -> tuple[Tensor, State]:
        count = int(state.get("moves", 0)) + 1
        mean = _recall(state, "mean", step).lerp(step, 1 - self.beta1)
        square = self._next_square(_recall(state, "square", step), step.square())
        own = {"mean": mean, "square": square, "moves": torch.tensor(count)}
        return self._rate(count) * mean / (square.sqrt() + self.tau), own

    def _next_square(self, old: Tensor, new: Tensor) -> Tensor:
        return old - (1 - self.beta2) * new * (old - new).sign()

    def _rate(self, count: int) -> float:
        return self.eta


@dataclass(frozen=True)
class FedAdam(FedYogi):
    """η·m / (√v + τ), with running means of the step and its square (Reddi et al., 2021).

    Its options are those of `FedYogi`.
    """

    eta: Positive = 0.1

    def _next_square(self, old: Tensor, new: Tensor) -> Tensor:
        return old.lerp(new, 1 - self.beta2)

    def _rate(self, count: int) -> float:
        # Flower corrects the means' bias with one step more than were taken.
        return self.eta * math.sqrt(1 - self.beta2 ** (count + 1)) / (1 - self.beta1 ** (count + 1))


@dataclass(frozen=True)
class AnnealedAdam(FedAdam):
    """Adam with a ridge penalty, and a rate that falls over the second half of `rounds`.

    The penalty joins the step before Adam scales it, so that a weight which few rows inform stays
    small. It is the server's, so that updates hold only what the devices' data says.

    Args:
        rounds: From this step on, the rate is a twentieth of η.
        decay: The step gets −decay times each weight, but for the biases.
        rows: If above 0, `decay` is meant for so many rows, and shrinks if the devices have more.
            A deployment's recipe is chosen on a sample.
    """

    eta: Positive = 0.01
    tau: Positive = 1e-8
    rounds: Count = 150
    decay: NonNegative = 0.0
    rows: Whole = 0

    def __call__(self, step: Tensor, about: About, state: State) -> tuple[Tensor, State]:
        step, model = step.clone(), about.model
        weights = model.layout.views(model.weights)
        decay = self.decay * (self.rows / about.rows if 0 < self.rows < about.rows else 1)
        for name, own in model.layout.views(step).items():
            if own.ndim > 1:
                own.sub_(weights[name], alpha=decay)
        return super().__call__(step, about, state)

    def _rate(self, count: int) -> float:
        falling = min(1, max(_LAST_RATE, 2 * (1 - count / self.rounds)))
        return falling * self.eta * math.sqrt(1 - self.beta2**count) / (1 - self.beta1**count)


OPTIMIZERS: dict[str, Callable[..., ServerStep]] = {
    "sgd": Unchanged,
    "momentum": FedAvgM,
    "adam": FedAdam,
    "annealed-adam": AnnealedAdam,
    "yogi": FedYogi,
}
