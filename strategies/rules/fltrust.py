"""FLTrust (Cao, Fang, Liu and Gong, NDSS 2021)."""

from torch import Tensor

from strategies.rules.base import Context, Rule, Verdict
from strategies.rules.numerics.arithmetic import dots, norm, norms, ratio


def audit(updates: Tensor, root_update: Tensor) -> Verdict:
    """score = max(0, cos(update, root update)); scale = ‖root update‖ / ‖update‖."""
    lengths, root_length = norms(updates), norm(root_update)
    trust = ratio(dots(updates, root_update), lengths * root_length).clamp(0, 1)
    return Verdict.of(trust, ratio(root_length, lengths), "does not point along the root update")


class FLTrust(Rule):
    """Trust each update by its cosine with the root update, and rescale it to that norm."""

    needs_root = True

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        return audit(updates, context.require_root().update())
