"""Say before a private run which devices' guards keep them out, and stop if too few are left."""

from collections.abc import Mapping

from floa_app.assembly.privacy import PrivateError
from floa_app.parties.experiment import Experiment
from strategies.rules import CannotAggregateError
from strategies.sampling import round_size

ADVICE = (
    "such a device takes part only with privacy-epsilon, with fewer num-server-rounds, "
    "or if the model is the cause, with a larger one"
)
_MOST_NAMED = 5


def require_round(experiment: Experiment) -> None:
    """Raise `PrivateError` unless the protocol takes a round of the experiment's devices."""
    size = round_size(len(experiment.split.devices), experiment.server.fraction_train)
    try:
        experiment.protocol.check_count(size)
    except CannotAggregateError as obstacle:
        raise PrivateError(f"a round has the wrong size: {obstacle}") from None


def objections(experiment: Experiment) -> dict[str, str]:
    """By name, why each simulated device that takes no part does not."""
    guards = {name: experiment.guard_of(device) for device, name in experiment.names.items()}
    return {name: why for name, own in guards.items() if own and (why := own.objection())}


def left_out(found: Mapping[str, str], count: int, fewest: int) -> list[str]:
    """A warning about these objections of `count` devices. Raises unless `fewest` remain."""
    if not found:
        return []
    names = ", ".join(list(found)[:_MOST_NAMED]) + (" and more" if len(found) > _MOST_NAMED else "")
    first, why = next(iter(found.items()))
    text = f"cannot hide {len(found)} of the {count} devices ({names}). Of {first} {why}; {ADVICE}"
    if count - len(found) < fewest:
        raise PrivateError(f"a private run needs {fewest} devices, and {text}")
    return [f"This private run leaves devices out, since it {text}."]
