"""Before a run, the server asks the devices for how many rounds their privacy lasts."""

import math

from floa_app.deploy.link import BUDGET
from floa_app.deploy.party import RETRAINING_FILE
from floa_app.deploy.retraining import shorten
from floa_app.deploy.transport import DeployedNodes
from floa_app.runs.exposure import left_out
from floa_app.runs.loop import Run
from strategies.protocol.packets import Packet

_NO_NEW_BUDGET = (
    "earlier runs count too, and each device sizes its noise by its own num-server-rounds; "
    "lower the server's, or agree on a higher privacy-epsilon"
)
_FEWEST_ROUNDS = 10


def check_budgets(run: Run, nodes: DeployedNodes) -> None:
    """Refuse a run that could not go on for half of its rounds, and name who cannot."""
    guard, to_play = run.experiment.guard, run.privacy.to_play
    if run.settings.defence.privacy_epsilon:
        earlier = run.folder.summary()
        # A finished run that only delivers its model needs no quorum, and knows what it spent.
        only_delivers = not to_play and earlier.get("status") == "finished"
        known: tuple[dict[int, int], float] = {}, earlier.get("epsilon") or 0.0
        left, run.privacy.spent_before = known if only_delivers else _ask(run, nodes, to_play)
        run.privacy.require_budget(left, _NO_NEW_BUDGET)
    elif guard and to_play:
        needed = math.ceil(guard.rounds * to_play / run.settings.run.num_server_rounds / 2)
        left, names = _ask(run, nodes, needed)[0], nodes.link.party.roster().device_names()
        found = {
            names[device]: f"no more than {max(0, own)} rounds may be opened"
            for device, own in left.items()
            if own < needed
        }
        run.cautions += left_out(found, len(left), run.experiment.protocol.fewest)


def shortens(run: Run, nodes: DeployedNodes) -> bool:
    """Cut a new retraining down to the rounds that enough guards allow. Returns whether it did."""
    party, planned = nodes.link.party, run.settings.run.num_server_rounds
    if run.folder.exists() or not (
        run.experiment.guard and (party.folder / RETRAINING_FILE).exists()
    ):
        return False
    left = sorted(_ask(run, nodes, planned)[0].values(), reverse=True)
    if not _FEWEST_ROUNDS <= (rounds := left[run.experiment.protocol.fewest - 1]) < planned:
        return False
    nodes.link.say(f"The sites' guards allow {rounds} rounds, and not {planned}.")
    shorten(party, rounds)
    return True


def _ask(run: Run, nodes: DeployedNodes, most: int) -> tuple[dict[int, int], float]:
    """For how many rounds each device says it can pay, and the highest ε that any has spent.

    A device that does not say counts as able to pay for `most`.
    """
    nodes.await_quorum()
    party = nodes.link.party
    members = party.roster().active("device")
    left, highest = {member.device: most for member in members.values()}, 0.0
    query = {
        "agreement": party.agreement,
        "rounds": most,
        "experiment": run.folder.experiment_id if run.folder.exists() else "",
        "retrains": (party.folder / RETRAINING_FILE).exists(),
    }
    for name, reply in nodes.link.ask(BUDGET, Packet(query), nodes.link.online("device")):
        told = reply.header if isinstance(reply, Packet) and name in members else {}
        if type(told.get("rounds-left")) is int:
            left[members[name].device] = told["rounds-left"]
        if type(told.get("epsilon")) is float and told["epsilon"] > highest:
            highest = told["epsilon"]
    return left, highest
