"""Plain averaging, and the oracle that averages honest devices alone."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from strategies.rules.base import Context, Decision, Needs, Rule, Verdict
from strategies.rules.updates import Masked, Updates


def mean_of(updates: Updates, verdict: Verdict) -> Decision:
    """The verdict with its weighted mean, which for masked updates only the server can form."""
    if isinstance(updates, Masked):
        return verdict, None
    return verdict, torch.cat([verdict.combine(block) for _, block in updates.blocks()])


class FedAvg(Rule):
    """The mean of the updates, with no defence.

    Every device counts the same, since nobody can check the example count that it reports.
    """

    declared = Needs(reads_in_parts=True, runs_privately=True)

    def weigh(self, updates: Updates, context: Context) -> Decision:
        return mean_of(updates, Verdict.of(torch.ones(len(updates))))


@dataclass
class Oracle(Rule):
    """The mean of the honest updates: a yardstick for simulations, not a defence.

    Args:
        misbehaves: Whether, in a round, a device attacks or is faulty.
    """

    misbehaves: Callable[[int, int], bool] = lambda round_, device: False

    declared = Needs(reads_in_parts=True, knows_attackers=True)

    def weigh(self, updates: Updates, context: Context) -> Decision:
        honest = [not self.misbehaves(context.round, k) for k in context.device_ids(updates)]
        return mean_of(updates, Verdict.of(torch.tensor(honest), refusal="known to misbehave"))
