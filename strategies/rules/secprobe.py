"""SecProbe, as the paper on unreliable clients ran it."""

from torch import Tensor

from strategies.rules.base import Context, Rule, Verdict


class SecProbe(Rule):
    """Drop a model when at least half of the others do better on the root data."""

    needs_root = True

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        losses = context.losses_after(updates)
        better = (losses < losses[:, None]).sum(dim=1)
        kept = (better == 0) | (2 * better < len(updates) - 1)
        return Verdict.of(kept, refusal="at least half of the others have a lower root loss")
