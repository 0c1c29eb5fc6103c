"""Momentum on the devices (Karimireddy, He and Jaggi, 2021), around any trainer."""

from torch import Tensor

from floa_app.training.local import LocalTraining, Trainer


class WithMomentum(Trainer):
    """Send m ← β·m + (1 − β)·update, which spreads less among honest devices."""

    def __init__(self, trainer: Trainer, beta: float) -> None:
        self.inner, self._beta = trainer, beta
        self.corrects_drift, self.forgets = trainer.corrects_drift, trainer.forgets
        self.coordinatewise = trainer.coordinatewise
        self.gradients_per_batch = trainer.gradients_per_batch

    def train(self, local: LocalTraining) -> Tensor:
        return local.state("momentum").lerp_(self.inner.train(local), 1 - self._beta).clone()

    def caution(self, learning_rate: float) -> str:
        return self.inner.caution(learning_rate)
