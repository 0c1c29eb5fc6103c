"""How much each admitted update counts. A low weight is no accusation."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from strategies.rules.base import Context
from strategies.rules.cone.view import View
from strategies.rules.numerics.fitting import Adam, loss_slopes
from strategies.rules.numerics.shares import within

_FIT_RATE = 0.5
_COVERAGE_POWER = 4
_NEAR = 0.7  # of the pretend devices' median remainder
_LEAD_SCALE = 0.3
_LARGEST = {1: 1, 2: 2 / 3}  # weight, by the number of updates
_LEAST, _MOST = 0.125, 2  # times an even share


def typical(far: Tensor, leads: Tensor | None, over_bar: Tensor, coverage: float) -> Tensor:
    """How typical each update is, from 0 to 1. `far` is its remainder over a pretend device's."""
    near = (_NEAR / far).clamp(1e-6, 1).square()
    near = near if leads is None else near * (leads / _LEAD_SCALE).sigmoid().clamp(min=1e-12)
    # Devices with classes that the root lacks lie far from the cone. The bar then says more.
    covered = coverage**_COVERAGE_POWER
    return near**covered * (over_bar + (1 - over_bar) * covered)


def prior_of(view: View, kept: Tensor, copies: Tensor, scores: Tensor, scales: Tensor) -> Tensor:
    """The weights of the `kept` updates before the fit, if all devices count the same."""
    # Wrong labels make long updates, which is the only sign of them in uncovered classes.
    short = _COVERAGE_POWER * (1 - view.coverage) * scales[kept].clamp(min=1e-30).log()
    return (short - copies.log() + scores[kept].log()).softmax(0)


def doubts(view: View, prior: Tensor) -> Tensor:
    """What multiplies the dues of sites: 1, as far as the root data covers the classes.

    Real sites differ, and `prior` or a fit to the root would starve those that are least typical.
    """
    return (prior / prior.max()) ** (1 - view.coverage**_COVERAGE_POWER)


def fitted(
    view: View, kept: Tensor, prior: Tensor, scales: Tensor, steps: int, context: Context
) -> Tensor:
    """The weights of the `kept` updates after the fit."""
    loss, start = partial(context.require_root().loss, balanced=True), context.require_weights()
    mixtures = view.mixtures
    rows = view.rows if view.is_projected else view.rows[kept.to(view.rows.device)]

    def slopes(coefficients: Tensor) -> Tensor:
        if mixtures is None:
            return loss_slopes(loss, start, rows, coefficients)
        return mixtures[kept] @ loss_slopes(loss, start, rows, coefficients @ mixtures[kept])

    best = _fit(slopes, scales[kept], prior, steps)
    # A loss that sees only some classes would starve the others.
    return torch.lerp(prior, best, view.coverage**_COVERAGE_POWER)


def limited(weights: Tensor, prior: Tensor, view: View, copies: Tensor, count: int) -> Tensor:
    """Clamp each weight between an eighth of an even share of `count` and twice its prior.

    So the fit cannot silence a device, or give it the whole step.
    """
    least = _LEAST * view.coverage**_COVERAGE_POWER / count / copies.double()
    most = (_MOST * prior.clamp(min=1 / len(prior))).clamp(max=_LARGEST.get(len(prior), 0.5))
    return within(weights, least, most)


def _fit(
    slopes_at: Callable[[Tensor], Tensor], scales: Tensor, prior: Tensor, steps: int
) -> Tensor:
    """From `prior`, towards the weights with the least class-balanced loss on the root data."""
    logits, adam = prior.log(), Adam(_FIT_RATE)
    for _ in range(steps):
        weights = logits.softmax(dim=0)
        slopes = scales * slopes_at(weights * scales)
        logits = logits - adam.step(weights * (slopes - weights @ slopes))
    return logits.softmax(dim=0)
