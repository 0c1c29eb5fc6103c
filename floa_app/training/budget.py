"""A device's budget of differential privacy, by Opacus's Rényi accountant."""

import logging
import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

_ORDERS = [*(tenths / 10 for tenths in range(11, 110)), *range(11, 64), 128, 256, 512, 1024]
# Fractional orders are slow, and the search for the noise tries many. With fewer it errs safely.
_SEARCHED_ORDERS = [order for order in _ORDERS if order < 3 or order % 0.5 == 0]
_SPARE_DEVIATIONS = 2
_SURVEY_ALONE, _KEPT_FOR_SURVEYS, _SPARE_DELTA = 0.15, 0.05, 0.01  # shares of ε, ε and δ
_MOST_SURVEYS = 100  # more than any budget pays for


class Spending(NamedTuple):
    """Steps of the Gaussian mechanism, each on a Poisson sample of the examples."""

    rate: float
    multiplier: float
    """The noise's standard deviation, over the most that one example can add."""
    steps: int


@dataclass(frozen=True)
class Budget:
    epsilon: float
    delta: float
    clip: float
    rounds: int
    """In how many a device expects to train, with some to spare."""
    seeded: bool = True
    """Whether a simulation takes its noise from `seed`, which only a benchmark can afford."""
    surveyed: bool = False
    """Whether a part of it is kept for a survey, and for a second one."""

    def for_a_round(self, rate: float, steps: int) -> Spending:
        """With as little noise as lets the budget last."""
        # Few different rates save most of the accountant's time, and blur a device's size.
        rate = min(1, 2 ** (round(2 * math.log2(rate)) / 2))
        epsilon = self.epsilon * (1 - _KEPT_FOR_SURVEYS * self.surveyed)
        return Spending(rate, _multiplier(epsilon, self._delta, rate, steps * self.rounds), steps)

    def for_a_survey(self) -> Spending:
        """One Gaussian mechanism on all rows. Beside the training it adds about 2% of ε."""
        return Spending(1, _multiplier(_SURVEY_ALONE * self.epsilon, self._delta, 1, 1), 1)

    @property
    def spare_delta(self) -> float:
        """The chance that a survey may have of telling a category that one row alone has."""
        return self.delta * _SPARE_DELTA / _MOST_SURVEYS

    @property
    def _delta(self) -> float:
        return self.delta * (1 - _SPARE_DELTA * self.surveyed)

    def epsilon_of(self, spent: Iterable[Spending]) -> float:
        divergences = sum(_divergences(rate, noise) * steps for rate, noise, steps in spent)
        with warnings.catch_warnings(action="ignore"):  # that more orders might give less
            found = _accountants().analysis.rdp.get_privacy_spent(
                orders=_ORDERS, rdp=divergences, delta=self._delta
            )
        return max(0.0, float(found[0]))


def coarse_count(count: int) -> int:
    """The nearest power of √2, which seldom shows whether one example is there."""
    return round(2 ** (round(2 * math.log2(max(1, count))) / 2))


def rounds_to_plan(rounds: int, fraction: float) -> int:
    """How often a device is selected is binomial. About one in fifty is selected more often."""
    mean = rounds * fraction
    return min(rounds, math.ceil(mean + _SPARE_DEVIATIONS * math.sqrt(mean * (1 - fraction))))


@cache
def _multiplier(epsilon: float, delta: float, rate: float, steps: int) -> float:
    with warnings.catch_warnings(action="ignore"):
        found = _accountants().utils.get_noise_multiplier(
            target_epsilon=epsilon,
            target_delta=delta,
            sample_rate=rate,
            steps=steps,
            accountant="rdp",
            epsilon_tolerance=epsilon / 100,
            alphas=_SEARCHED_ORDERS,
        )
    return float(found)


@cache
def _divergences(rate: float, multiplier: float) -> np.ndarray:
    compute = _accountants().analysis.rdp.compute_rdp
    return np.asarray(compute(q=rate, noise_multiplier=multiplier, steps=1, orders=_ORDERS))


@cache
def _accountants() -> Any:
    """Opacus is slow to import, and then sets up the root logger unless that has a handler."""
    logging.root.addHandler(guard := logging.NullHandler())
    try:
        import opacus.accountants.utils
    finally:
        logging.root.removeHandler(guard)
    return opacus.accountants
