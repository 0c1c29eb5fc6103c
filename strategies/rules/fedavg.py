"""Plain averaging, and the oracle that averages honest devices alone."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from strategies.rules.base import Context, Decision, Needs, Rule, Verdict
from strategies.rules.updates import Masked, Updates


def mean_of(updates: Updates, verdict: Verdict, context: Context) -> Decision:
    """The verdict with its weighted mean, unless the updates are masked or sizes have a say."""
    if isinstance(updates, Masked) or context.sizes:
        return verdict, None
    return verdict, torch.cat([verdict.combine(block) for _, block in updates.blocks()])


class FedAvg(Rule):
    """The mean of the updates, with no defence.

    Devices count the same, or by `Context.sizes`; never by an example count in their replies.
    """

    declared = Needs(reads_in_parts=True, runs_privately=True)

    def weigh(self, updates: Updates, context: Context) -> Decision:
        return mean_of(updates, Verdict.of(torch.ones(len(updates))), context)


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
        verdict = Verdict.of(torch.tensor(honest), refusal="known to misbehave")
        return mean_of(updates, verdict, context)
