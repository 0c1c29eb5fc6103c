"""A reconstruction of FL-Auditor (Zhang et al., 2024) from its abstract alone."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.rules import fltrust
from strategies.rules.base import Context, Verdict
from strategies.rules.limits import Share
from strategies.rules.memory import Remembering
from strategies.rules.updates import Matrix


@dataclass
class FLAuditor(Remembering):
    """A reconstruction: FLTrust on a sample of the updates; the rest keep their last score.

    Args:
        sample: The share of a round's updates that are scored afresh.
    """

    sample: Share = 0.5

    needs_root = True

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        devices = context.device_ids(updates)
        fresh = fltrust.audit(Matrix(updates), context.require_root().update())
        by_id = sorted(range(len(devices)), key=devices.__getitem__)
        for drawn in context.sample(len(devices), math.ceil(self.sample * len(devices))).tolist():
            self.memory[f"score/{devices[by_id[drawn]]}"] = fresh.scores[by_id[drawn]]
        none = fresh.scores.new_zeros(())
        scores = torch.stack([self.recall(f"score/{device}", none) for device in devices])
        return Verdict.of(scores, fresh.scales, "not yet audited, or failed its last audit")
