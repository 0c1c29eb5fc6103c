"""Cox's loss and the C-index. Targets hold a time and an event, and an output is a log hazard."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def cox_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """Minus the log of the partial likelihood, with Breslow's ties, over the number of rows.

    A row is compared only with the others of its batch, so each site has its own baseline hazard.
    """
    times, order = (-targets[:, 0]).sort(stable=True)
    risks = outputs.reshape(-1)[order]
    still_at_risk = risks.logcumsumexp(0)[torch.searchsorted(times, times, right=True) - 1]
    return ((still_at_risk - risks) * targets[order, 1]).mean()


def survival_scores(outputs: Tensor, targets: Tensor) -> dict[str, Any]:
    """Harrell's C-index: of two rows, how often the first to have its event has the higher risk.

    Equal risks count half. A row that is censored at the time of an event outlived that event.
    """
    risks = outputs.reshape(-1).cpu().numpy()
    times, events = targets.cpu().numpy().T
    order = np.lexsort((-events, times))
    risks, times, events = risks[order], times[order], events[order] > 0
    event_times = times[events]
    # For each event, the position of the first row that is known to have lasted longer.
    starts = np.searchsorted(times, event_times) + np.searchsorted(
        event_times, event_times, "right"
    )
    starts -= np.searchsorted(event_times, event_times)
    if not (pairs := (len(times) - starts).sum()) or np.isnan(risks).any():
        return {"c-index": None}
    ranks = np.unique(risks, return_inverse=True)[1]
    wins = sum(_lower_after(ranks, starts, ranks[events] + tie) for tie in (0, 1)) / 2
    return {"c-index": float(wins / pairs)}


def _lower_after(ranks: np.ndarray, starts: np.ndarray, limits: np.ndarray) -> int:
    """The sum over the queries of how many of `ranks[start:]` lie below the limit.

    Each such tail is a union of blocks whose sizes are powers of 2, so it takes n log² n steps.
    """
    ranks, lengths, found = ranks[::-1], len(ranks) - starts, 0
    for bit in range(len(ranks).bit_length()):
        keys = np.sort((np.arange(len(ranks)) >> bit) * (len(ranks) + 1) + ranks)
        blocks = (lengths >> bit)[used := (lengths >> bit) % 2 == 1] - 1
        ends = np.searchsorted(keys, blocks * (len(ranks) + 1) + limits[used])
        found += int((ends - (blocks << bit)).sum())
    return found
