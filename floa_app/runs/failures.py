"""Whether a run has failed to give a model worth the name, and why."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from floa_app.runs.folder import Line
from floa_app.runs.summary import loss_in
from strategies.protocol.admission import NOT_FINITE

_BLOWN_UP = 20  # times the first model's loss, and at least that much


class RunFailure(NamedTuple):
    kind: str
    """`diverged` or `stalled`."""
    cause: str


def diverged(sign: str) -> RunFailure:
    """The failure of a run whose numbers grew without bound, as `sign` shows."""
    advice = "lower learning-rate or server-learning-rate, or set clip-norm"
    return RunFailure("diverged", f"the training diverged: {sign}; {advice}")


def failure_of(
    lines: Sequence[Line], last_audit: Sequence[Line], first_evaluation: Callable[[], Line]
) -> RunFailure | None:
    """The failure of a run that played all its rounds, if it has one.

    A model that a simulated attack ruined is that experiment's result, and no failure.

    Args:
        lines: Those of `metrics.jsonl`.
        last_audit: The last round's lines of the audit log.
        first_evaluation: Evaluates the model that the run began with.
    """
    is_attacked = any(line.get("attackers") for line in lines)
    if not is_attacked and (sign := _sign_of_divergence(lines, last_audit, first_evaluation)):
        return diverged(sign + (", though nobody attacks" if "attackers" in lines[0] else ""))
    reasons = [line["skipped"] for line in lines if line["skipped"]]
    if 2 * len(reasons) <= len(lines):
        return None
    rounds = f"{len(reasons)} of {len(lines)} rounds were"
    rounds = "every round was" if len(reasons) == len(lines) else rounds
    cause = f"{rounds} skipped, last because: {reasons[-1]}"
    refusals = Counter(own["reason"] for own in last_audit if own["score"] is None)
    if lines[-1]["skipped"] and refusals and refusals.most_common(1)[0][0] != reasons[-1]:
        cause += f" (the commonest refusal: {refusals.most_common(1)[0][0]})"
    return RunFailure("stalled", cause)


def _sign_of_divergence(
    lines: Sequence[Line], last_audit: Sequence[Line], first_evaluation: Callable[[], Line]
) -> str:
    if not math.isfinite(loss := loss_in(lines[-1])):
        return "the loss is not finite"
    if last_audit and all(line["reason"].endswith(NOT_FINITE) for line in last_audit):
        return "no device's update is finite"
    if loss > _BLOWN_UP and loss > _BLOWN_UP * (first := loss_in(first_evaluation())) > 0:
        return f"the loss rose from {first:.3g} to {loss:.3g}"
    return ""
