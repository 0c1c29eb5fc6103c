"""The server's line to the roster's nodes, each of which it knows by its key."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping

from flwr.app import MessageType
from flwr.serverapp import Grid

from floa_app.deploy.keys import as_flower_stores_it
from floa_app.deploy.live import Live
from floa_app.deploy.party import Party
from floa_app.deploy.patience import Patience
from floa_app.deploy.trouble import Trouble
from strategies.flower import wire
from strategies.flower.exchange import LATE, exchange_packets
from strategies.flower.nodes import AUDIT
from strategies.flower_internals.gate import ReplyLimit
from strategies.flower_internals.local_grid import LocalGrid
from strategies.flower_internals.shelf import Shelf
from strategies.protocol.packets import Failure, Packet, Reply

BUDGET, GATHER, EVALUATE = "query.budget", "query.gather", "query.evaluate"
SURVEY, PROPOSAL, NOTICE = "query.survey", "query.proposal", "query.notice"
VOTE, DELIVERY = "query.vote", "query.delivery"
SMALL = ReplyLimit.for_model(0, 0)
"""Of a reply without arrays."""

_PHASES = {
    **dict.fromkeys((BUDGET, PROPOSAL), "starting"),
    SURVEY: "surveying",
    **dict.fromkeys((MessageType.TRAIN, NOTICE), "training"),
    **dict.fromkeys((GATHER, AUDIT), "auditing"),
    **dict.fromkeys((EVALUATE, VOTE), "evaluating"),
    DELIVERY: "delivering",
}
_GRACE = 60.0  # seconds that a start waits for the rest, once enough are there
_MANY = 100  # the status lags a tenth of a second for so many that are awaited
# A node of format version 1 knows of no other release, and takes its agreement for other settings.
_OF_ANOTHER_RELEASE = "this node's settings.toml or schema.json differs from the server's"


class Link:
    """Who is connected, and their replies. `say` writes to the server's log."""

    def __init__(self, party: Party, grid: Grid, say: Callable[[str], None]) -> None:
        self.party, self.say, self.round = party, say, 0
        self.patience = Patience(party.settings.run.round_timeout)
        self._grid, self._live = LocalGrid(grid, Shelf(party.folder)), Live(party.folder)
        self._grace, self._said = _GRACE, ""
        self._nodes: dict[str, int] = {}

    def online(self, role: str) -> list[str]:
        """The roster's members with that role who are connected now."""
        nodes = {node.public_key: node.node_id for node in self._grid.get_nodes()}
        members = self.party.roster().active(role).items()
        keys = {name: as_flower_stores_it(member.node_key) for name, member in members}
        online = {name: nodes[key] for name, key in keys.items() if key in nodes}
        self._nodes |= online
        return list(online)

    def node_of(self, name: str) -> int:
        """The id that a member had when it was last `online`."""
        return self._nodes[name]

    def wait_until(self, can_start: Callable[[list[str], list[str]], bool]) -> None:
        """Until it holds for the connected devices and auditors.

        The first time, those that are missing then get another minute.
        """
        ready = math.inf
        while True:
            roster, devices, auditors = (
                self.party.roster(),
                *map(self.online, ("device", "auditor")),
            )
            phase = "starting" if (is_enough := can_start(devices, auditors)) else "waiting"
            self._live.update(
                {"phase": phase, "connected": sorted(devices + auditors), "awaited": []}
            )
            if is_enough:
                ready = min(ready, time.monotonic())
                expected = len(roster.active("device")) + len(roster.active("auditor"))
                if len(devices + auditors) == expected or time.monotonic() - ready >= self._grace:
                    self._grace = 0
                    return
            self.pause(
                f"Waiting: {len(devices)} devices and {len(auditors)} auditors are connected", phase
            )

    def pause(self, status: str, phase: str = "waiting") -> None:
        """Wait a second. The log has the status, unless it was the last one too."""
        self._live.update({"phase": phase})
        if status != self._said:
            self.say(status)
        self._said = status
        time.sleep(1)

    def exchange(
        self, kind: str, requests: Mapping[str, Packet], limit: ReplyLimit = SMALL
    ) -> Iterator[tuple[str, Reply]]:
        """Send each member its request, and give the replies as they come."""
        devices = self.party.roster().active("device")
        timeouts = {name: self.patience.of(name) for name in requests}
        contents = {
            id(own): wire.to_content(own) for own in {id(p): p for p in requests.values()}.values()
        }
        # The time to live keeps a node that comes back from working through old requests. It
        # also has to cover the time that sending them takes.
        messages = {
            name: wire.request(
                contents[id(own)], self._nodes[name], kind, self.round, 1.25 * timeouts[name] + 1
            )
            for name, own in requests.items()
        }
        awaited, began, seconds = set(requests), time.monotonic(), {}
        self._live.update({"phase": _PHASES[kind], "awaited": sorted(awaited)})
        for name, reply in exchange_packets(self._grid, messages, timeouts, limit.size):
            awaited.remove(name)
            self._live.update({"awaited": sorted(awaited)}, len(awaited) // _MANY / 10)
            if isinstance(reply, Packet):
                seconds[name] = time.monotonic() - began
            elif reply in LATE and name in devices:
                self.patience.missed(name)
            is_other = isinstance(reply, Failure) and reply.reason.endswith(_OF_ANOTHER_RELEASE)
            yield name, Failure(f"the node failed: {Trouble.RELEASE}") if is_other else reply
        if kind == MessageType.TRAIN:
            self.patience.trained(seconds)

    def ask(
        self, kind: str, request: Packet, names: Collection[str], limit: ReplyLimit = SMALL
    ) -> Iterator[tuple[str, Reply]]:
        """The same request to all of them."""
        return self.exchange(kind, dict.fromkeys(names, request), limit)
