"""FLTrust (Cao, Fang, Liu and Gong, NDSS 2021)."""

from dataclasses import replace

from torch import Tensor

from strategies.rules.base import Context, Decision, Needs, Rule, Verdict, usual_length
from strategies.rules.numerics.arithmetic import norm, ratio
from strategies.rules.updates import Updates

_REFUSAL = "does not point along the root update"


def audit(updates: Updates, root_update: Tensor) -> Verdict:
    """score = max(0, cos(update, root update)); scale = ‖root update‖ / ‖update‖."""
    lengths, root_length = updates.lengths(), norm(root_update)
    trust = ratio(updates.inner_products(root_update), lengths * root_length).clamp(0, 1)
    return Verdict.of(trust, ratio(root_length, lengths), _REFUSAL)


class FLTrust(Rule):
    """Trust each update by its cosine with the root update, and rescale it to that norm."""

    needs_root = True
    declared = Needs(reads_in_parts=True, runs_privately=True, allows_for_noise=True)

    def weigh(self, updates: Updates, context: Context) -> Decision:
        verdict = audit(updates, context.require_root().update())
        if noisy := context.noisy_lengths():  # at the root update's length, little signal is left
            lengths = updates.lengths()
            verdict = replace(verdict, scales=ratio(usual_length(lengths, noisy), lengths))
        return verdict, None

    def directions(self, context: Context) -> Tensor:
        return context.require_root().update()[None]

    def most_directions(self, classes: int) -> int:
        return 1
