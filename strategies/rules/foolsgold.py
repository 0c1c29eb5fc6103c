"""FoolsGold (Fung, Yoon and Beschastnikh, 2020)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.rules.base import Context, Verdict
from strategies.rules.limits import Positive
from strategies.rules.memory import Remembering
from strategies.rules.numerics.arithmetic import ratio
from strategies.rules.numerics.geometry import pairwise_cosines
from strategies.rules.numerics.kernels import gram


@dataclass
class FoolsGold(Remembering):
    """Distrust devices whose summed updates resemble another device's.

    Args:
        confidence: The factor on the logit. A larger one makes trust nearer to all or nothing.
    """

    confidence: Positive = 1.0

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        keys = [f"sum/{device}" for device in context.device_ids(updates)]
        for key, update in zip(keys, updates, strict=True):
            self.memory[key] = self.recall(key, update.new_zeros(())) + update
        similarity = pairwise_cosines(gram(torch.stack([self.memory[key] for key in keys])))
        closest = similarity.fill_diagonal_(0).amax(dim=1)
        # Pardon a device that resembles a sybil less than the sybils resemble each other.
        pardon = torch.where(closest > closest[:, None], closest[:, None] / closest, 1.0)
        novelty = 1 - (similarity * pardon).amax(dim=1)
        novelty = torch.where(novelty > 1e-9, novelty, 0.0)  # rounding must not make a winner
        trust = self.confidence * (ratio(novelty, novelty.max()).logit() + 0.5)
        return Verdict.of(trust.clamp(0, 1), refusal="its history resembles another device's")
