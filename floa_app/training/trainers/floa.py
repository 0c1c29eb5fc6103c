"""FL-OA's local training (Zhang et al., arXiv 2608.01095): Algorithm 2."""

from dataclasses import dataclass

from torch import Tensor

from floa_app.training.local import LocalTraining, Trainer
from strategies.rules.base import require


@dataclass
class FLOATrainer(Trainer):
    """An ascent step, a proximal term, and a correction for the offsets of earlier rounds."""

    alpha: float = 1.0
    beta: float = 0.1
    ascent: bool = True
    correction: bool = True

    coordinatewise = True

    def __post_init__(self) -> None:
        require(self.alpha > 0, "alpha must be above 0")
        require(0 <= self.beta <= 1, "beta must be between 0 and 1")
        self.gradients_per_batch = 2 if self.ascent and self.beta else 1

    def train(self, local: LocalTraining) -> Tensor:
        weights, rate = local.weights, local.learning_rate
        # Line 8 subtracts ĝ + W/α at every step, so the sum is made once.
        pull = local.start / self.alpha
        if self.correction:
            pull = pull + local.state("correction")

        for batch in local.batches:  # lines 2 and 3
            gradient = local.gradient(weights, batch)  # line 4
            if self.ascent and self.beta:
                uphill = weights.add(gradient, alpha=rate)  # line 5
                gradient.lerp_(local.gradient(uphill, batch), self.beta)  # lines 6 and 7
            local.descend(gradient.add_(weights, alpha=1 / self.alpha).sub_(pull))  # line 8

        offset = weights.sub_(local.start)
        return self.finish(offset, local.state("correction")) if self.correction else offset

    def finish(self, offset: Tensor, correction: Tensor) -> Tensor:
        correction.sub_(offset, alpha=1 / self.alpha)  # line 9
        return offset.sub_(correction, alpha=self.alpha)  # line 10

    def caution(self, learning_rate: float) -> str:
        if learning_rate / self.alpha < 2:
            return ""
        return "learning-rate / alpha is 2 or more, which makes the proximal term unstable"
