"""The transport of the Flower strategy, whose caller sends the training requests for it."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from logging import INFO

from flwr.app import Message, MessageType, RecordDict
from flwr.common import log
from flwr.serverapp import Grid

from strategies.flower import wire
from strategies.flower.exchange import exchange_packets
from strategies.flower.guarded_grid import matched, reply_limit
from strategies.flower_internals.grids import is_simulation, unguarded
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Packet, Reply

AUDIT = "query.audit"


class Nodes:
    """One node is one device. A round is `connect`, `requests`, `deliver`, then `play_round`."""

    def __init__(self, auditor: int | None, fewest: int, timeout: float, models: int) -> None:
        self._reply_models = models
        self.auditor, self._fewest, self._audit_timeout = auditor, fewest, timeout
        self._connected: list[int] = []
        self._requests: dict[int, Message] = {}
        self._replies: Iterable[Message] = ()

    def connect(self, grid: Grid) -> None:
        """Wait for enough devices. Those that come later take part from the next round on."""
        self._grid = unguarded(grid)
        while True:
            self._connected = [node for node in grid.get_node_ids() if node != self.auditor]
            if len(self._connected) >= self._fewest:
                return
            log(INFO, "Waiting for devices: %d of %d", len(self._connected), self._fewest)
            time.sleep(1)

    def devices(self) -> Sequence[int]:
        """The nodes that were connected when the round began, less the auditor."""
        return self._connected

    def requests(
        self, round_: int, model: GlobalModel, selected: Sequence[int], content: RecordDict
    ) -> list[Message]:
        """A training request with this content for each selected node."""
        self._requests = {n: wire.request(content, n, MessageType.TRAIN, round_) for n in selected}
        return list(self._requests.values())

    def adopt(self, requests: Mapping[int, Message]) -> list[Message]:
        """Requests that another strategy made. Their nodes are the round's devices."""
        self._requests, self._connected = dict(requests), list(requests)
        return list(requests.values())

    def deliver(self, replies: Iterable[Message]) -> None:
        """Hand over the replies that Flower's loop has collected."""
        self._replies = replies

    def collect(
        self, round_: int, model: GlobalModel, selected: Sequence[int]
    ) -> Iterator[tuple[int, Reply]]:
        """Each delivered reply, under the node that was asked for it."""
        replies, self._replies = self._replies, ()
        for key, arrived in matched(self._requests, replies):
            yield key, wire.read_reply(arrived)

    def audit(self, request: Packet) -> Mapping[str, Reply]:
        """The reply of the one auditor."""
        return {"the auditor": self.ask_auditor(request)}

    def ask_auditor(self, request: Packet) -> Reply:
        """Send a request to the auditor's node, and wait for its reply."""
        assert self.auditor is not None
        request = request.with_header({"simulated": is_simulation(self._grid)})
        message = wire.request(wire.to_content(request), self.auditor, AUDIT)
        limit = reply_limit(message) * self._reply_models
        return dict(exchange_packets(self._grid, {0: message}, self._audit_timeout, limit))[0]
