"""FLTrust (Cao, Fang, Liu and Gong, NDSS 2021)."""

from torch import Tensor

from strategies.rules.base import Context, Verdict
from strategies.rules.numerics.arithmetic import norm, ratio
from strategies.rules.updates import Decision, Updates, UpdatesRule

_REFUSAL = "does not point along the root update"


def audit(updates: Updates, root_update: Tensor) -> Verdict:
    """score = max(0, cos(update, root update)); scale = ‖root update‖ / ‖update‖."""
    lengths, root_length = updates.lengths(), norm(root_update)
    trust = ratio(updates.inner_products(root_update), lengths * root_length).clamp(0, 1)
    return Verdict.of(trust, ratio(root_length, lengths), _REFUSAL)


class FLTrust(UpdatesRule):
    """Trust each update by its cosine with the root update, and rescale it to that norm."""

    needs_root = True

    def weigh(self, updates: Updates, context: Context) -> Decision:
        return audit(updates, context.require_root().update()), None
