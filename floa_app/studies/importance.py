"""FL-OA's Figure 7: the last round's importance values, and its updates' similarity."""

import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from floa_app.assembly.experiment import assemble
from floa_app.runs.rounds import rounds
from floa_app.settings.model import Settings
from floa_app.simulation.local_engine import local_engine
from floa_app.support.errors import InputError, RunError
from strategies.rules import Context, Verdict
from strategies.rules.floa import FLOA, critical_mask, importance_of

_SHOWN = 500


@dataclass
class _Watched(FLOA):
    seen: dict[int, Tensor] = field(default_factory=dict)

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        self.seen = dict(zip(context.device_ids(updates), updates.clone(), strict=True))
        return super().judge(updates, context)


def importance_settings(settings: Settings) -> Settings:
    if settings.defence.strategy != "fl-oa" or settings.defence.strategy_options:
        raise InputError("the importance study is of strategy = 'fl-oa', without options")
    return settings


def importance_study(settings: Settings) -> dict[str, Any]:
    rule, last = _Watched(settings.defence.kappa), settings.run.num_server_rounds
    experiment = replace(assemble(settings), make_rule=lambda: rule)
    with tempfile.TemporaryDirectory() as scratch:
        engine = local_engine(experiment, experiment.make_store(Path(scratch)))
        for round_, _ in rounds(engine, experiment.initial_model, last):
            if round_ < last:
                rule.seen = {}
    devices = sorted(rule.seen, key=lambda device: experiment.threats.misbehaves(last, device))
    attacks = torch.tensor([experiment.threats.misbehaves(last, device) for device in devices])
    if not 0 < attacks.sum() < len(devices):
        raise RunError("the last round needs admitted updates of attackers and of honest devices")
    return compare(
        torch.stack([rule.seen[d] for d in devices]).cpu(), attacks, settings.defence.kappa
    )


def compare(updates: Tensor, attacks: Tensor, kappa: float) -> dict[str, Any]:
    importance = importance_of(updates)
    top = importance.topk(min(_SHOWN, updates.shape[1])).values
    critical, whole = _cosines(updates * critical_mask(importance, kappa)), _cosines(updates)
    return {
        "separation-critical": _separation(critical, attacks),
        "separation-all": _separation(whole, attacks),
        "importance": {
            "attacks": attacks.tolist(),
            "honest": top[~attacks].mean(dim=0).tolist(),
            "attackers": top[attacks].mean(dim=0).tolist(),
            "critical-cosines": critical.tolist(),
            "all-cosines": whole.tolist(),
        },
    }


def _cosines(updates: Tensor) -> Tensor:
    units = torch.nn.functional.normalize(updates.double(), dim=1)
    return units @ units.T


def _separation(cosines: Tensor, attacks: Tensor) -> float:
    """The mean cosine within the two groups, less that between them."""
    same = attacks[:, None] == attacks
    return float(cosines[same & ~torch.eye(len(same), dtype=torch.bool)].mean()) - float(
        cosines[~same].mean()
    )
