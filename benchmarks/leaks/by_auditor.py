"""The auditor's attack: a device's rows by gradient matching, on all it sees over a whole run.

It is told more than a real auditor knows: every device's number of rows, and each row's label.
The model is an MLP with one hidden layer, and a device takes one step on all its rows.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from benchmarks.leaks.listening import Heard
from strategies.private.measuring import BUCKETS, SKETCHES

VICTIM = 0

_ROUNDS_AT_ONCE = 12
_RATE, _SOFTNESS = 0.15, 0.1


@dataclass(frozen=True)
class Matching:
    """Looks for rows whose training gives the numbers that were heard."""

    heard: Heard
    seed: int = 0

    def rows(self, numbers: Collection[str], steps: int) -> Tensor:
        """Its guesses, from any of these `numbers`.

        - `steps`: the sums of all updates, which the shared models show. All rows are then sought.
        - `products`: the victim's length, and its products with the directions.
        - `sketches`: 256 random projections of the victim's update, new in each round.
        """
        draws, experiment = torch.Generator().manual_seed(self.seed), self.heard.experiment
        devices = experiment.split.devices[: None if "steps" in numbers else VICTIM + 1]
        labels = [experiment.data.train.targets[own] for own in devices]
        width = experiment.data.sample(1)[0].numel()
        guessed = [(0.5 * torch.randn(len(own), width, generator=draws)) for own in labels]
        adam = torch.optim.Adam([own.requires_grad_() for own in guessed], _RATE)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, steps)
        for done in torch.linspace(0, 1, steps).tolist():
            # Later models fit the rows, and leave the search many false minima.
            reach = max(_ROUNDS_AT_ONCE, round(len(self._weights) * done**2))
            rounds = torch.randperm(reach, generator=draws)[:_ROUNDS_AT_ONCE]
            updates = [self._updates(rounds, *own) for own in zip(guessed, labels, strict=True)]
            adam.zero_grad()
            self._mismatch(rounds, torch.stack(updates, dim=1), numbers).backward()
            adam.step()
            schedule.step()
        return torch.cat(guessed).detach()

    def _mismatch(self, rounds: Tensor, updates: Tensor, numbers: Collection[str]) -> Tensor:
        true = self._true[rounds]
        length = true[:, VICTIM].norm(dim=1, keepdim=True)
        gap, terms = (updates[:, VICTIM] - true[:, VICTIM]) / length, []
        if "steps" in numbers:
            shares = torch.stack(self.heard.shares)[rounds, :, None].float()
            step = (shares * true).sum(dim=1)
            terms.append(((shares * updates).sum(dim=1) - step) / step.norm(dim=1, keepdim=True))
        if "products" in numbers:
            terms.append((self._bases[rounds] @ gap[..., None])[..., 0])
            terms.append(updates[:, VICTIM].norm(dim=1, keepdim=True) / length - 1)
        if "sketches" in numbers:
            terms.append((self._sketches[rounds] @ gap[..., None])[..., 0])
        return torch.cat(terms, dim=1).square().sum()

    def _updates(self, rounds: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
        """One step in each round. A ReLU's switch gets a slope, to guide the search."""
        learner = self.heard.experiment.learner
        first, bias, last, offset = learner.network.layout.views(self._weights[rounds]).values()
        before = rows @ first.mT + bias[:, None]
        soft = (before / _SOFTNESS).sigmoid()
        hidden, awake = before.relu(), (before > 0) + soft - soft.detach()
        chances = (hidden @ last.mT + offset[:, None]).softmax(dim=2)
        pulls = (one_hot(labels, chances.shape[2]) - chances) / len(rows)
        back = (pulls @ last) * awake
        layers = back.mT @ rows, back.sum(dim=1), pulls.mT @ hidden, pulls.sum(dim=1)
        return learner.recipe.learning_rate * torch.cat([own.flatten(1) for own in layers], dim=1)

    @cached_property
    def _weights(self) -> Tensor:
        return torch.stack(self.heard.weights)

    @cached_property
    def _true(self) -> Tensor:
        return torch.stack(self.heard.updates)

    @cached_property
    def _bases(self) -> Tensor:
        """Orthonormal, so that a small difference between two directions counts in full."""
        return torch.linalg.qr(normalize(torch.stack(self.heard.directions), dim=2).mT).Q.mT

    @cached_property
    def _sketches(self) -> Tensor:
        draws, (rounds, size) = torch.Generator().manual_seed(self.seed), self._weights.shape
        buckets = one_hot(torch.randint(BUCKETS, (rounds, SKETCHES, size), generator=draws))
        signs = torch.randint(2, (rounds, SKETCHES, size, 1), generator=draws) * 2 - 1
        return (buckets * signs).mT.flatten(1, 2) / SKETCHES**0.5
