"""Theorem 1 of Ma et al., "Federated Learning with Unreliable Clients"."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    smoothness: float
    """β"""
    lipschitz: float
    """ρ"""
    divergence: float
    """δ"""
    largest_norm: float
    """Θ"""
    omega: float
    """The least 1 / ‖w − w*‖²."""
    gap: float
    """ε, the least F(w) − F(w*)."""


@dataclass(frozen=True)
class Theorem:
    constants: Constants
    learning_rate: float
    total_steps: int
    devices: int
    probability: float = 0.0
    scale: float = 1.0
    noise: float = 0.0

    def drift(self, steps: float) -> float:
        """φ(τ): how far τ local steps stray from as many centralised ones."""
        c, eta = self.constants, self.learning_rate
        exponent = steps * math.log1p(eta * c.smoothness)
        if not c.divergence or not c.smoothness:
            return 0.0
        if exponent > 700:
            return math.inf
        return max(0.0, c.divergence * (math.expm1(exponent) / c.smoothness - eta * steps))

    @property
    def damage(self) -> float:
        """What faults add to φ in each round."""
        shrinking = (1 - self.scale) * self.constants.largest_norm
        return self.probability * (shrinking + 2 * self.noise / (math.pi * math.sqrt(self.devices)))

    def cost(self, steps: float) -> float:
        """H(τ) of Appendix B: the only part of the bound that depends on τ."""
        return (self.drift(steps) + self.damage) / steps

    def bound(self, steps: float) -> float:
        """Equation 7, or infinity where its denominator is not positive and it says nothing."""
        c, eta = self.constants, self.learning_rate
        if c.gap <= 0:
            return math.inf
        rate = (
            c.omega * eta * (1 - c.smoothness * eta / 2) - c.lipschitz * self.cost(steps) / c.gap**2
        )
        return 1 / (self.total_steps * rate) if rate > 0 else math.inf

    def best_steps(self) -> int:
        return min(range(1, self.total_steps + 1), key=self.cost)
