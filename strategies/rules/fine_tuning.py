"""Clipped super-fine-tuning after norm bounding, as in Hammer and Anvil (Fenaux et al., 2025)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.rules.base import Context, Outcome, Rule
from strategies.rules.clipping import NormClipping
from strategies.rules.limits import Count, Iterations, Positive
from strategies.rules.numerics.arithmetic import clipping_factors, norms

_CYCLE = 20
_LATE_PEAK = 0.01  # of the first half's


@dataclass
class ClippedFineTuning(Rule):
    """Clip to the median norm. In every `every`th round, then train on the root data.

    Args:
        every: The rounds from one fine-tuning to the next.
        steps: Its gradient steps.
        rate: The peak of its cyclic learning rate.
        clip: The largest norm of a gradient.
    """

    every: Count = 100
    steps: Iterations = 200
    rate: Positive = 0.3
    clip: Positive = 1.0

    needs_root = True

    def aggregate(self, updates: Tensor, context: Context) -> Outcome:
        verdict = context.sized(NormClipping().judge(updates, context))
        step = verdict.combine(updates)
        if context.round % self.every == 0:
            for number in range(self.steps):
                step = step - self._rate_at(number) * self._clipped_gradient(step, context)
        return Outcome(step, verdict)

    def _rate_at(self, number: int) -> float:
        """It rises and falls in each cycle: high peaks to forget, and then low ones to settle."""
        peak = self.rate * (1 if 2 * number < self.steps else _LATE_PEAK)
        return peak * (1 - abs(2 * (number % _CYCLE + 0.5) / _CYCLE - 1))

    def _clipped_gradient(self, step: Tensor, context: Context) -> Tensor:
        with torch.enable_grad():
            weights = (context.require_weights() + step).requires_grad_()
            (gradient,) = torch.autograd.grad(context.require_root().loss(weights), weights)
        return gradient * clipping_factors(norms(gradient[None]), self.clip).to(gradient)
