"""Bulyan (El Mhamdi, Guerraoui and Rouault, 2018)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.rules.base import Context, Outcome, Tolerant, Verdict
from strategies.rules.krum import ranking
from strategies.rules.numerics.arithmetic import column_blocks, indicator, median
from strategies.rules.numerics.geometry import squared_distances


@dataclass
class Bulyan(Tolerant):
    """Choose n − 2f updates by repeated Krum; average the n − 4f values nearest each median."""

    def fewest_updates(self) -> tuple[int, str]:
        return 4 * self.f + 3, "4f + 3"

    def aggregate(self, updates: Tensor, context: Context) -> Outcome:
        count, distances = len(updates), squared_distances(updates)
        totals, left, chosen = distances.sum(dim=1), list(range(count)), []
        for _ in range(count - 2 * self.f):
            best = ranking(distances[left][:, left], self.f, totals[left])[0]
            chosen.append(left.pop(int(best)))
        step = torch.empty_like(updates[0])
        for block in column_blocks(updates):
            values = updates[chosen, block].double()
            gaps = (values - median(values)).abs()
            nearest = gaps.topk(count - 4 * self.f, dim=0, largest=False).indices
            step[block] = values.gather(0, nearest).mean(dim=0)
        return Outcome(step, Verdict.of(indicator(chosen, updates), refusal="Krum never chose it"))
