"""The cone audit: does an update look like training on a mixture of correctly labelled classes?

docs/cone.md explains each step, and what it owes to BOBA, SmartFL and ByGARS.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from strategies.rules.base import Context, Decision, Needs, Verdict, require, usual_length
from strategies.rules.cone import signs
from strategies.rules.cone.admission import PRETENDED, by_evidence
from strategies.rules.cone.balance import probes
from strategies.rules.cone.bar import USUAL_BAR, over_the_bar
from strategies.rules.cone.migration import migrated
from strategies.rules.cone.projection import as_masked, projected_view
from strategies.rules.cone.view import View
from strategies.rules.cone.weighing import doubts, fitted, limited, prior_of
from strategies.rules.limits import Count
from strategies.rules.memory import Remembering
from strategies.rules.numerics.arithmetic import clipping_factors
from strategies.rules.root_data import REGRESSION_GROUPS, References, Rehearsal, RootExamples
from strategies.rules.updates import MOST_DIRECTIONS, Masked, Updates

_FIRST_PRETENDERS, _PRETENDERS = 24, 4
_PROBES, _MISLABELLED = 3, 2  # the mislabelled directions take the places of probes
_MIRRORED = "rising", "harm"
_NOISY_CLIP = 1.25  # times the usual length with noise


@dataclass
class ConeAudit(Remembering):
    """Admit updates that look like honest training, and fit their weights to the root data.

    Args:
        bar: If given, admit by a fixed bar, this share of the best devices' projections. There are
            then no pretend devices, and no findings.
        groups: The most reference updates. More classes than that share groups.
        fit_steps: Adam's steps in fitting the weights to the root loss.
        mirror: Whether to look for reversed updates.
        history: Whether a device's earlier updates count.
        clip: Whether to clip each update to the references' median norm.
        without: Signs to leave out, joined by +, to study what each adds.
    """

    bar: float | None = None
    groups: Count = 20
    fit_steps: int = 5
    mirror: bool = True
    history: bool = True
    clip: bool = True
    without: str = ""

    needs_root = True
    declared = Needs(runs_privately=True, allows_for_noise=True, scores_are_final=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= (self.bar or 0) < 1, "bar must be at least 0 and below 1")
        require(0 <= self.fit_steps <= 1_000_000, "fit-steps must be from 0 to 1,000,000")
        known = f"without takes {', '.join(signs.COLUMN)}, joined by +"
        require(set(self._left_out) <= signs.COLUMN.keys(), known)

    def weigh(self, updates: Updates, context: Context) -> Decision:
        (references, rehearsal), noisy = self._train(context), context.noisy_lengths()
        pretenders = rehearsal.updates if rehearsal else references.updates[:0]
        if noisy and not isinstance(updates, Masked):
            updates = as_masked(updates.matrix(), self.directions(context))
        if isinstance(updates, Masked):
            view = projected_view(references, updates, pretenders, context)
        else:
            rows = torch.cat([references.updates, updates.matrix(), pretenders])
            view = View.of(references, context.layout, rows)
        most = None
        if noisy:
            lengths = updates.lengths().cpu()
            most = clipping_factors(lengths, _NOISY_CLIP * usual_length(lengths, noisy))
        return self._judge(view, rehearsal, context.device_ids(updates), context, most), None

    def directions(self, context: Context) -> Tensor:
        references, rehearsal = self._train(context)
        if rehearsal is None:
            return references.updates
        found = [references.updates]
        if rehearsal.mislabelled is not None:
            found.append(rehearsal.mislabelled)
        wanted = _PROBES if rehearsal.has_classes else _MISLABELLED
        room = min(wanted + len(found[0]), MOST_DIRECTIONS) - sum(map(len, found))
        if room > 0 and not context.noisy_lengths():  # noise has no balance
            found.append(probes(references.updates, context.layout, room, context.generator))
        return torch.cat(found)

    def most_directions(self, classes: int) -> int:
        # Classes that the root data lacks get a group of their own.
        references = min(classes or REGRESSION_GROUPS, self.groups) + (classes > self.groups)
        if self.bar is not None:
            return references
        return references + (_PROBES if classes else _MISLABELLED)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        super().load_state_dict(migrated(state))

    def _train(self, context: Context) -> tuple[References, Rehearsal | None]:
        root, rehearsal = context.require_root(), None
        if self.bar is None and isinstance(root, RootExamples):
            count = _PRETENDERS if PRETENDED in self.memory else _FIRST_PRETENDERS
            rehearsal = root.rehearse(self.groups, count)
        return rehearsal.references if rehearsal else root.references(self.groups), rehearsal

    def _judge(
        self,
        view: View,
        rehearsal: Rehearsal | None,
        devices: Sequence[int],
        context: Context,
        largest_scales: Tensor | None,
    ) -> Verdict:
        if not self.history:
            self.load_state_dict({k: v for k, v in self.memory.items() if k == PRETENDED})
        admission = self._by_bar(view, self._remember(devices, view))
        if rehearsal:
            known = view, rehearsal, devices, context, self._left_out, admission.scores
            admission = by_evidence(self.memory, *known)
        scales = clipping_factors(view.lengths, view.bound if self.clip else torch.inf)
        scores, scales = admission.scores.clone(), scales[: len(devices)]
        if self.clip and largest_scales is not None:
            scales = scales.minimum(largest_scales)
        if len(kept := scores.nonzero()[:, 0]):
            copies = view.accomplices(kept) if rehearsal else view.copies(kept)
            prior = prior_of(view, kept, copies, scores, scales)
            if sizes := context.sizes:
                own = doubts(view, prior)
                weights, factors = sizes.weigh([devices[k] for k in kept.tolist()], own)
                scales[kept] *= factors
            else:
                weights = fitted(view, kept, prior, scales, self.fit_steps, context)
                weights = (
                    limited(weights, prior, view, copies, len(devices)) if rehearsal else weights
                )
            scores[kept] = weights
        device = view.rows.device
        return replace(admission, scores=scores.to(device), scales=scales.to(device))

    @property
    def _left_out(self) -> list[str]:
        return [*filter(None, self.without.split("+")), *(() if self.mirror else _MIRRORED)]

    def _by_bar(self, view: View, records: Tensor) -> Verdict:
        everyone = torch.stack([t for key, t in self.memory.items() if key.startswith("record/")])
        height = USUAL_BAR if self.bar is None else self.bar
        return over_the_bar(view, records, everyone, height, self.mirror)

    def _remember(self, devices: Sequence[int], view: View) -> Tensor:
        """For each device its number of updates, and the sums of their shares and leads."""
        now = torch.stack([torch.ones_like(view.share), view.share, view.lead], dim=1)
        for device, row in zip(devices, now, strict=False):
            self.memory[f"record/{device}"] = self.recall(f"record/{device}", 0 * row) + row
        return torch.stack([self.memory[f"record/{device}"] for device in devices])
