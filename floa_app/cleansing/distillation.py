"""Teach a fresh model a trained one's answers on clean inputs (knowledge distillation).

The student starts from nothing and never meets a trigger, so it learns no backdoor that needs one.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from floa_app.cleansing.variation import Images, Rows, Variation, Vectors, axes_of
from floa_app.training.evaluation import ROWS_AT_ONCE
from floa_app.training.network import seeded
from floa_app.training.recipe import Loss

Teacher = Callable[[Tensor], Tensor]

_RATE, _DECAY, _WARM_UP = 3e-3, 0.1, 0.1
_BATCH, _STEPS = 64, 1500
_TABLE_STEPS, _TABLE_DECAY = 1000, 2.0  # a rare combination is learnt last
_TOKEN_PASSES, _LABELLED_STEPS = 4, 300
_FEW = 300  # examples, of which nine in ten are varied


@dataclass(frozen=True)
class Lessons:
    """Clean inputs, and what kind they are.

    Attributes:
        inputs: Numbers, tokens, or images as `(n, channels, height, width)`.
        has_classes: Whether the outputs are logits. Others are learnt by their squared error.
        columns: For a table, each column's number of inputs.
        steps: How many the student takes. By default that suits its kind.
    """

    inputs: Tensor
    has_classes: bool = True
    columns: Sequence[int] = ()
    steps: int = 0

    def taught(self, student: nn.Module, teacher: Teacher, seed: int) -> nn.Module:
        """The `student`, trained on what the `teacher` answers."""
        variation, known = self._variation, self._answers(teacher)

        def loss(rows: Tensor, draws: torch.Generator) -> Tensor:
            with torch.no_grad():
                batch = variation.varied(self.inputs[rows], draws)
                answers = teacher(batch) if known is None else known[rows]
            # A number, unlike a class, changes with every change of its input.
            seen = variation.soiled(batch, draws) if self.has_classes else batch
            return self._loss(student(seen), answers)

        return self._trained(student, loss, self.steps or self._steps_for(student), seed)

    def labelled(self, student: nn.Module, targets: Tensor, loss: Loss, seed: int) -> nn.Module:
        """For comparison: the `student`, trained on the inputs' own targets with no teacher."""
        steps = min(_LABELLED_STEPS, self._steps_for(student))
        return self._trained(
            student, lambda rows, _: loss(student(self.inputs[rows]), targets[rows]), steps, seed
        )

    def _trained(
        self,
        student: nn.Module,
        loss_on: Callable[[Tensor, torch.Generator], Tensor],
        steps: int,
        seed: int,
    ) -> nn.Module:
        trained = [own for own in student.parameters() if own.requires_grad]
        optimizer = torch.optim.AdamW(
            trained,
            _RATE,
            weight_decay=_TABLE_DECAY if self.columns and self.has_classes else _DECAY,
        )
        draws, inputs = torch.Generator().manual_seed(seed), self.inputs
        student.train()
        with seeded(seed, inputs.device), torch.enable_grad():
            for step in range(steps):
                rows = torch.randint(len(inputs), (_BATCH,), generator=draws).to(inputs.device)
                share = min((step + 1) / steps / _WARM_UP, (1 - step / steps) / (1 - _WARM_UP))
                optimizer.param_groups[0]["lr"] = _RATE * share
                optimizer.zero_grad()
                loss_on(rows, draws).backward()
                optimizer.step()
        return student.eval()

    @property
    def _variation(self) -> Variation:
        share = min(0.9, 0.9 * (_FEW / len(self.inputs)) ** 0.5)
        if not self.inputs.is_floating_point():
            return Variation()
        if self.columns:
            # Swapping makes rows with a part of a trigger, so only a few rows get it.
            return Rows(0 if self._are_many else share, self.columns)
        if self.inputs.ndim != 4:
            return Vectors(share)
        # The axes of a few images cost more accuracy, and remove no more.
        return Images(share, axes_of(self.inputs) if self._are_many else None)

    @property
    def _are_many(self) -> bool:
        return len(self.inputs) > 3 * _FEW

    def _steps_for(self, student: nn.Module) -> int:
        """Dense layers are cheap, and get more. Not on many images, where that adds nothing."""
        if not self.inputs.is_floating_point():
            return min(_STEPS, max(100, _TOKEN_PASSES * len(self.inputs) // _BATCH))
        if self.columns and self.has_classes:
            return _TABLE_STEPS
        layers = (own for own in student.modules() if [*own.parameters(recurse=False)])
        are_many_images = self.inputs.ndim == 4 and self._are_many
        is_dense = all(isinstance(own, nn.Linear) for own in layers)
        return 2 * _STEPS if is_dense and not are_many_images else _STEPS

    @torch.no_grad()
    def _answers(self, teacher: Teacher) -> Tensor | None:
        """Inputs that are never varied need asking only once."""
        if self.inputs.is_floating_point():
            return None
        return torch.cat([teacher(own) for own in self.inputs.split(ROWS_AT_ONCE)])

    def _loss(self, outputs: Tensor, answers: Tensor) -> Tensor:
        """A teacher's exact probabilities would give away its slope towards a trigger.

        So the student hears only the class, except in a table, whose users need probabilities.
        """
        if not self.has_classes:
            return functional.mse_loss(outputs, answers)
        outputs, answers = (_two_logits(own) for own in (outputs, answers))
        told = answers.softmax(dim=1) if self.columns else answers.argmax(dim=1)
        return functional.cross_entropy(outputs, told)


def afresh(module: nn.Module) -> nn.Module:
    """A copy whose trainable layers are initialised anew. Raises `ValueError` if some cannot be."""
    fresh = copy.deepcopy(module)
    for name, layer in fresh.named_modules():
        if not (trains := [own.requires_grad for own in layer.parameters(recurse=False)]):
            continue
        reset = getattr(layer, "reset_parameters", getattr(layer, "_reset_parameters", None))
        if all(trains) and reset:
            reset()
        elif any(trains):
            raise ValueError(f"its layer {name or type(layer).__name__} cannot be initialised anew")
    return fresh


def _two_logits(outputs: Tensor) -> Tensor:
    """A lone logit is that of class 1."""
    outputs = outputs.reshape(len(outputs), -1)
    return outputs if outputs.shape[1] > 1 else torch.cat([0 * outputs, outputs], dim=1)
