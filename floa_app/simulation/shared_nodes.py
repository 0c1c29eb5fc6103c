"""Flower's simulated nodes, of which one audits and the others share the devices."""

from collections.abc import Iterator, Mapping, Sequence

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from floa_app.parties.experiment import Experiment
from floa_app.simulation.cluster import require_shared
from floa_app.simulation.workspace import Workspace
from floa_app.support.errors import InputError, RunError
from strategies import find_auditor
from strategies.flower import wire
from strategies.flower.exchange import NO_REPLY, exchange_packets
from strategies.flower.nodes import Nodes
from strategies.flower_internals.grids import is_simulation
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Failure, Packet, Reply, unbundle

_START_TIMEOUT = 1800.0
_LARGEST_REPLY = 1 << 27  # Ray holds several copies of a message at once


class SharedNodes(Nodes):
    """The `Transport` of a simulation on Flower. Any node can play any device."""

    def __init__(
        self, experiment: Experiment, grid: Grid, workspace: Workspace, timeout: float
    ) -> None:
        if not is_simulation(grid):
            raise InputError("this app simulates its devices; on real nodes, use `floa deploy`")
        super().__init__(
            find_auditor(grid, _START_TIMEOUT), 1, timeout, experiment.protocol.reply_models
        )
        self._experiment, self._grid = experiment, grid
        self._address = {"workspace": str(workspace.path)}
        self._nodes = sorted(set(grid.get_node_ids()) - {self.auditor})
        if not self._nodes:
            raise InputError(
                "num-supernodes must be at least 2: the auditor, and one for the devices"
            )
        self._prepare(require_shared(workspace.manifest))

    def connect(self, grid: Grid) -> None:
        """A simulation's nodes neither come nor go."""

    def devices(self) -> Sequence[int]:
        return range(len(self._experiment.split.devices))

    def requests(
        self, round_: int, model: GlobalModel, selected: Sequence[int], content: RecordDict
    ) -> list[Message]:
        """What any client gets, and a header that names the devices to play."""
        self._asked = list(self._assign(selected, model))
        self._requests = {}
        for number, (node, devices) in enumerate(self._asked):
            header = wire.to_content(Packet({**self._address, "round": round_, "devices": devices}))
            own = RecordDict({**header, **content})
            self._requests[number] = wire.request(own, node, MessageType.TRAIN, round_)
        return list(self._requests.values())

    def collect(
        self, round_: int, model: GlobalModel, selected: Sequence[int]
    ) -> Iterator[tuple[int, Reply]]:
        for number, reply in super().collect(round_, model, selected):
            asked = self._asked[number][1]
            parts = unbundle(reply) if isinstance(reply, Packet) else dict.fromkeys(asked, reply)
            yield from ((device, parts[device]) for device in asked)

    def audit(self, request: Packet) -> Mapping[str, Reply]:
        """One node plays every simulated auditor."""
        return {
            f"auditor-{k}": self.ask_auditor(request.with_header({**self._address, "auditor": k}))
            for k in range(self._experiment.auditors)
        }

    def _prepare(self, cpus: int) -> None:
        """Let the workers, one for each CPU at most, load their data before any clock starts."""
        content, nodes = wire.to_content(Packet(self._address)), self._nodes
        requests = {
            k: wire.request(content, nodes[k % len(nodes)], "query.prepare") for k in range(cpus)
        }
        for _, reply in exchange_packets(self._grid, requests, _START_TIMEOUT):
            if isinstance(reply, Failure) and reply != NO_REPLY:
                raise RunError(reply.reason)

    def _assign(
        self, selected: Sequence[int], model: GlobalModel
    ) -> Iterator[tuple[int, list[int]]]:
        if len(self._nodes) >= len(self.devices()):
            yield from ((self._nodes[device], [device]) for device in selected)
            return
        most = max(1, _LARGEST_REPLY // model.weights.nbytes)
        for position, node in enumerate(self._nodes):
            own = list(selected[position :: len(self._nodes)])
            yield from ((node, own[start : start + most]) for start in range(0, len(own), most))
