"""The floor that any federation with root data has to beat."""

from torch import Tensor

from strategies.rules.base import Context, Outcome, Rule, Verdict


class RootOnly(Rule):
    """Train on the root data alone, and ignore the devices."""

    needs_root = True

    def aggregate(self, updates: Tensor, context: Context) -> Outcome:
        verdict = Verdict.of(updates.new_zeros(len(updates)), refusal="only the root data is used")
        return Outcome(context.require_root().update(), verdict)
