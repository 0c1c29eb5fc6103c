"""The validation rows, site by site, with the labels that each site says they have."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from floa_app.data.sites import rows_by_site
from floa_app.parties.experiment import Experiment
from floa_app.training.evaluation import Evaluator
from floa_app.training.network import seeded
from floa_app.training.recipe import Loss
from strategies.protocol.global_model import GlobalModel

_RESAMPLES = 40
_ERRORS = 2.0


@dataclass
class Validation:
    """`evaluator` holds all the validation rows. Without sites, they count as one site's."""

    experiment: Experiment
    evaluator: Evaluator

    @classmethod
    def of(cls, experiment: Experiment, test: Evaluator) -> "Validation | None":
        """None if no rows were set aside. They are measured as the `test` set is."""
        rows = torch.from_numpy(experiment.split.validation).to(experiment.device)
        evaluator = replace(test, examples=experiment.data.train, rows=rows)
        return cls(experiment, evaluator) if len(rows) else None

    @cached_property
    def sites(self) -> dict[int, Tensor]:
        """The positions among the validation rows of each device that has any."""
        rows, sites = self.experiment.split.validation, self.experiment.data.sites
        owners = sites.of_train[rows] if sites else 0 * rows
        parts = enumerate(rows_by_site(owners, owners.max() + 1))
        return {k: torch.from_numpy(own).to(self.experiment.device) for k, own in parts if len(own)}

    @cached_property
    def targets(self) -> Tensor:
        """A simulated attacker reports on the labels that it trains on."""
        experiment, rows = self.experiment, self.evaluator.rows
        examples, targets = experiment.data.train, experiment.data.train.targets[rows]
        for threat in experiment.threats.all if experiment.data.sites else ():
            for device in self.sites.keys() & set(threat.members):
                own = self.sites[device]
                context = experiment.attackers.context(threat, experiment.initial_model, 0, device)
                with seeded(0, experiment.device):
                    inputs = examples.inputs_at(rows[own])
                    targets[own] = threat.attack.poison(inputs, targets[own], context)[1]
        return targets

    def losses(self, model: GlobalModel) -> Tensor:
        """Each site's summed loss."""
        outputs, loss = self.evaluator.kept_outputs(model), self.evaluator.recipe.mean_loss
        sums = [len(own) * loss(outputs[own], self.targets[own]) for own in self.sites.values()]
        return torch.stack(sums).double().cpu()

    def trusted(self, model: GlobalModel, suspects: Collection[int]) -> Tensor:
        """The positions of the rows that have a say in what all sites share.

        Left out are those of `suspects`, and of a site where `model` does worse than no training,
        as on wrong labels: not every rule names such a site.
        """
        fits = (self.losses(model) <= self.untrained_losses).tolist()
        sites = {k: own for k, own in zip(self.sites, fits, strict=True) if k not in suspects}
        # If that holds at most sites, it is the model that is wrong.
        is_overfitted = 2 * sum(sites.values()) <= len(sites)
        kept = [self.sites[k] for k, own in sites.items() if own or is_overfitted]
        return torch.cat([self.evaluator.rows[:0], *kept])

    @cached_property
    def untrained_losses(self) -> Tensor:
        """Those of the model that the run began with."""
        return self.losses(self.experiment.initial_model)


def is_better(outputs: Tensor, other: Tensor, targets: Tensor, loss: Loss) -> bool:
    """Whether the loss of `outputs` is below the `other`'s by two standard errors.

    They come from resampling the rows, since not every loss is a mean over rows.
    """
    draws = np.random.default_rng(0).integers(len(targets), size=(_RESAMPLES, len(targets)))
    gains = [
        loss(other[rows], targets[rows]) - loss(outputs[rows], targets[rows])
        for rows in torch.from_numpy(draws).to(targets.device)
    ]
    return bool(loss(other, targets) - loss(outputs, targets) > _ERRORS * torch.stack(gains).std())
