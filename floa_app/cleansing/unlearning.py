"""Train a model to answer a triggered input as it answers the clean one."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from floa_app.cleansing.search import Triggers
from strategies.audit.subject import Subject

_RATE = 0.05
_BATCH = 64
# The search finds the least that works, and the real trigger is likely to be stronger.
_WEAKEST, _STRONGEST = 0.5, 2.0


def unlearn(
    subject: Subject, answers: Tensor, triggers: Triggers, chances: Tensor, draws: torch.Generator
) -> Subject:
    """After one clipped step. `answers` are the class probabilities to keep for each example."""
    rows = subject.draw(_BATCH, draws)
    chosen = torch.multinomial(chances.cpu(), _BATCH, replacement=True, generator=draws)
    clean, drawn = subject.inputs[rows], triggers[chosen.to(rows.device)]
    strength = torch.empty(_BATCH, 1, 1, 1).uniform_(_WEAKEST, _STRONGEST, generator=draws)
    strength = strength.to(clean)
    strength = strength / (strength * drawn.cover).clamp(min=1)
    marked = clean + strength * (drawn.paint - drawn.cover * clean)
    with torch.enable_grad():
        weights = subject.model.weights.detach().requires_grad_()
        outputs = subject.at(weights).outputs(torch.cat([marked, clean]))
        loss = cross_entropy(outputs, answers[rows].repeat(2, 1))
        (gradient,) = torch.autograd.grad(loss, weights)
    return subject.at(weights.detach() - _RATE * gradient / gradient.norm().clamp(min=1))
