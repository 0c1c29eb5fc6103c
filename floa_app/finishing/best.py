"""The model with the lowest validation loss so far."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from floa_app.finishing.validation import Validation, is_better
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import under


@dataclass
class Best:
    """A site's loss counts only up to the untrained model's.

    The better a model is, the worse it does on wrong labels. So a site that has them stays at that
    ceiling, and cannot vote for an early model.
    """

    validation: Validation
    model: GlobalModel | None = None
    round: int = 0
    loss: float = math.inf

    def consider(self, round_: int, model: GlobalModel) -> None:
        """Keep this round's model, unless an earlier one is better."""
        losses = self.validation.losses(model)
        loss = float(losses.minimum(self.validation.untrained_losses).sum())
        if loss <= self.loss:
            self.model, self.round, self.loss = model, round_, loss

    def or_last(
        self, round_: int, last: GlobalModel, suspects: Collection[int]
    ) -> tuple[int, GlobalModel]:
        """The round and the model to save: the last, unless the best is clearly better.

        Of many rounds, some early one fits a few validation rows best by chance alone.
        """
        validation, evaluator = self.validation, self.validation.evaluator
        if self.model is None or not len(rows := validation.trusted(self.model, suspects)):
            return round_, last
        best, other = (evaluator.outputs(own)[rows] for own in (self.model, last))
        is_clear = is_better(best, other, validation.targets[rows], evaluator.recipe.mean_loss)
        return (
            (self.round, self.model) if is_clear or not other.isfinite().all() else (round_, last)
        )

    def state_dict(self) -> dict[str, Tensor]:
        """For a checkpoint."""
        if self.model is None:
            return {}
        numbers = torch.tensor([self.round, self.loss], dtype=torch.float64)
        tensors = {name: own.clone() for name, own in self.model.pack().tensors.items()}
        return {**tensors, "round-and-loss": numbers}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` gave."""
        if state:
            experiment, (round_, self.loss) = (
                self.validation.experiment,
                state["round-and-loss"].tolist(),
            )
            saved = GlobalModel(
                experiment.initial_model.layout, state["weights"], under("buffer", state)
            )
            self.model, self.round = saved.to(experiment.device), int(round_)
