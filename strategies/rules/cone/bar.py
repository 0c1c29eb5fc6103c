"""Admission without pretend devices: refuse what has a smaller share than the best real ones."""

from torch import Tensor

from strategies.rules.base import Verdict
from strategies.rules.cone.view import View

USUAL_BAR = 0.7

_TIMES_CHANCE = 3.0


def over_the_bar(
    view: View, records: Tensor, everyone: Tensor, height: float, mirror: bool
) -> Verdict:
    """A record is a device's number of updates, and the sums of their shares and leads."""
    bar = height * view.coverage * float((everyone[:, 1] / everyone[:, 0]).quantile(0.9))
    # The bar is relative, so it would sink if nearly every device sent noise.
    of_noise = (len(view.references.updates) / view.size) ** 0.5
    chance = min(_TIMES_CHANCE * of_noise, height / 4)
    share, mean_share = view.share[: len(records)], records[:, 1] / records[:, 0]
    return Verdict.passing(
        {
            "unlike training on correctly labelled classes": share > max(bar, chance),
            "its updates so far are unlike training on correct labels": mean_share > bar,
            "its updates so far look reversed": (records[:, 2] > 0) | (not mirror),
        }
    )
