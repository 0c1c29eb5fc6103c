"""The cone audit: does an update look like training on a mixture of correctly labelled classes?

docs/cone.md explains each step, and what it owes to BOBA, SmartFL and ByGARS.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from strategies.rules.base import Context, Verdict, require, require_iterations
from strategies.rules.memory import Remembering
from strategies.rules.numerics.arithmetic import clipping_factors, median
from strategies.rules.numerics.cone_geometry import cone_shares
from strategies.rules.numerics.fitting import Adam, loss_slopes
from strategies.rules.numerics.geometry import pairwise_cosines
from strategies.rules.numerics.kernels import gram

_ENOUGH_EXAMPLES = 5  # for a class to count as covered by the root data
_TIMES_CHANCE = 3.0
_COPY = 0.99  # the cosine above which two updates are one vote
_FIT_RATE = 0.5
_COVERAGE_POWER = 4
_SHARE_OF_STAND_INS = 0.4


@dataclass
class ConeAudit(Remembering):
    """Admit updates near the cone of per-class root updates, and fit their weights to the root."""

    bar: float = 0.7
    groups: int = 20
    fit_steps: int = 5
    mirror: bool = True
    history: bool = True
    clip: bool = True

    needs_root = True

    def __post_init__(self) -> None:
        require(0 <= self.bar < 1, "bar must be at least 0 and below 1")
        require(self.groups >= 1, "groups must be at least 1")
        require_iterations("fit-steps", self.fit_steps, fewest=0)

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        references = context.require_root().references(self.groups)
        g = len(references.updates)
        products = gram(torch.cat([references.updates, updates])).cpu()
        require(bool(products.isfinite().all()), "training on the root data gave NaN or infinity")
        lengths, cosines = products.diagonal().sqrt(), pairwise_cosines(products)
        coverage = float((references.examples / _ENOUGH_EXAMPLES).clamp(max=1).mean())

        admission = self._admit(cosines[:g, :g], cosines[g:, :g], coverage, updates, context)
        bound = _bound(lengths[:g], references.known) if self.clip else torch.inf
        scales = clipping_factors(lengths[g:], bound)
        scores, kept = admission.scores.clone(), admission.scores > 0
        if kept.any():
            copies = (cosines[g:, g:][kept][:, kept] > _COPY).sum(dim=1).clamp(min=1)
            # Wrong labels make long updates, which is the only sign of them in uncovered classes.
            prior = (
                _COVERAGE_POWER * (1 - coverage) * scales[kept].clamp(min=1e-30).log()
                - copies.log()
            ).softmax(0)
            fitted = self._fit(updates[kept.to(updates.device)], scales[kept], prior, context)
            # A loss that sees only some classes would starve the others.
            scores[kept] = torch.lerp(prior, fitted, coverage**_COVERAGE_POWER)
        return replace(
            admission, scores=scores.to(updates.device), scales=scales.to(updates.device)
        )

    def _admit(
        self, between: Tensor, towards: Tensor, coverage: float, updates: Tensor, context: Context
    ) -> Verdict:
        share = cone_shares(between, towards)
        lead = coverage * (share - cone_shares(between, -towards))
        lead += (1 - coverage) * _falling_outputs(updates, context)
        mean_share, total_lead, best = self._remember(context.device_ids(updates), share, lead)
        bar = self.bar * coverage * best
        # The bar is relative, so it would sink if nearly every device sent noise.
        chance = min(_TIMES_CHANCE * (len(between) / updates.shape[1]) ** 0.5, self.bar / 4)
        return Verdict.passing(
            {
                "unlike training on correctly labelled classes": share > max(bar, chance),
                "its updates so far are unlike training on correct labels": mean_share > bar,
                "its updates so far look reversed": (total_lead > 0) | (not self.mirror),
            }
        )

    def _remember(
        self, devices: Sequence[int], share: Tensor, lead: Tensor
    ) -> tuple[Tensor, Tensor, float]:
        """Each device's mean share and summed lead, and the mean share that a tenth exceed."""
        if not self.history:
            self.memory.clear()
        now = torch.stack([torch.ones_like(share), share, lead], dim=1)
        for device, row in zip(devices, now, strict=True):
            self.memory[f"record/{device}"] = self.recall(f"record/{device}", 0 * row) + row
        own = torch.stack([self.memory[f"record/{device}"] for device in devices])
        everyone = torch.stack(list(self.memory.values()))
        best = (everyone[:, 1] / everyone[:, 0]).quantile(0.9)
        return own[:, 1] / own[:, 0], own[:, 2], float(best)

    def _fit(self, updates: Tensor, scales: Tensor, prior: Tensor, context: Context) -> Tensor:
        loss, start = partial(context.require_root().loss, balanced=True), context.require_weights()
        logits, adam = prior.log(), Adam(_FIT_RATE)
        for _ in range(self.fit_steps):
            weights = logits.softmax(dim=0)
            slopes = scales * loss_slopes(loss, start, updates, weights * scales)
            logits = logits - adam.step(weights * (slopes - weights @ slopes))
        return logits.softmax(dim=0)


def _bound(lengths: Tensor, known: Tensor) -> Tensor:
    """The references' median norm, and no less than a share of the stand-ins'.

    A few classes that are learnt well make short references. Alone they would clip the updates
    of all other classes, which are then learnt still worse.
    """
    bound = median(lengths[known])
    return bound if known.all() else bound.max(_SHARE_OF_STAND_INS * median(lengths[~known]))


def _falling_outputs(updates: Tensor, context: Context) -> Tensor:
    """The share of the output layer's values that fall, less the share that rise.

    Training lowers the outputs of every class that a device lacks, whatever the root holds.
    """
    size = sum(context.layout.sizes[-2:]) if context.layout else updates.shape[1]
    return -updates[:, -size:].sign().double().mean(dim=1).cpu()
