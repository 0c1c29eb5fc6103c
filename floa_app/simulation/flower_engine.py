"""A round on Flower's simulation, where one node audits and the others share the devices."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType
from flwr.serverapp import Grid

from floa_app.errors import InputError, RunError
from floa_app.parties.device import train_request
from floa_app.parties.experiment import Experiment
from floa_app.simulation.cluster import require_shared
from floa_app.simulation.collusion import collude
from floa_app.simulation.workspace import Workspace
from strategies import RobustStrategy, find_auditor
from strategies.flower import wire
from strategies.flower.strategy import AUDIT
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Failure, Packet, Reply, unbundle
from strategies.results import RoundResult
from strategies.sampling import select_devices

PREPARE = "query.prepare"

_START_TIMEOUT = 1800.0
_LARGEST_REPLY = 1 << 27  # Ray holds several copies of a message at once


class FlowerEngine(RobustStrategy):
    """The strategy, for nodes that each stand for several devices."""

    def __init__(
        self, experiment: Experiment, grid: Grid, workspace: Workspace, timeout: float
    ) -> None:
        auditor = self._auditor_node = find_auditor(grid, _START_TIMEOUT)
        self.store, self.aggregator = workspace.store(), experiment.make_aggregator()
        super().__init__(
            self.aggregator.rule,
            auditor=auditor,
            fraction_train=experiment.fraction_train,
            audit_timeout=timeout,
        )
        self._aggregator = self.aggregator
        self._experiment, self._grid, self._workspace, self._timeout = (
            experiment,
            grid,
            workspace,
            timeout,
        )
        self._nodes = sorted(set(grid.get_node_ids()) - {auditor})
        if not self._nodes:
            raise InputError(
                "num-supernodes must be at least 2: the auditor, and one for the devices"
            )
        self._prepare(require_shared(workspace.manifest))

    def play(self, round_: int, model: GlobalModel) -> RoundResult:
        self._model = model
        messages = self._train_messages(round_, ArrayRecord(), ConfigRecord())
        return self._aggregate(round_, wire.send(self._grid, messages, self._timeout))

    def _prepare(self, workers: int) -> None:
        """Let the workers load their data before any round's clock starts."""
        content = wire.to_content(self._addressed(Packet()))
        nodes = [self._nodes[i % len(self._nodes)] for i in range(workers)]
        for message in wire.send(
            self._grid, [Message(content, n, PREPARE) for n in nodes], _START_TIMEOUT
        ):
            if isinstance(reply := wire.read_reply(message), Failure):
                raise RunError(reply.reason)

    def _train_messages(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord
    ) -> Iterable[Message]:
        experiment = self._experiment
        everyone = range(len(experiment.split.devices))
        self._selected = select_devices(
            everyone, self._fraction_train, experiment.seed, server_round
        )
        shared = wire.to_content(Packet({}, self._model.pack().tensors))[wire.ARRAYS]
        self._asked: dict[int, list[int]] = {}
        messages = []
        for number, (node, devices) in enumerate(self._assign(self._selected)):
            header = self._addressed(train_request(server_round, self._model, devices)).header
            content = wire.to_content(Packet(header))
            content[wire.ARRAYS] = shared
            self._asked[number] = devices
            messages.append(Message(content, node, MessageType.TRAIN, group_id=str(number)))
        return messages

    def _assign(self, selected: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
        if len(self._nodes) >= len(self._experiment.split.devices):
            yield from ((self._nodes[device], [device]) for device in selected)
            return
        most = max(1, _LARGEST_REPLY // self._model.weights.nbytes)
        for position, node in enumerate(self._nodes):
            own = list(selected[position :: len(self._nodes)])
            yield from ((node, own[start : start + most]) for start in range(0, len(own), most))

    def _uploads(self, server_round: int, replies: Iterable[Message]) -> Mapping[int, Reply]:
        uploads: dict[int, Reply] = dict.fromkeys(self._selected, wire.NO_REPLY)
        for message in replies:
            reply, asked = wire.read_reply(message), self._asked[int(message.metadata.group_id)]
            parts = unbundle(reply) if isinstance(reply, Packet) else dict.fromkeys(asked, reply)
            uploads |= {device: parts[device] for device in asked}
        return collude(self._experiment, self.store, server_round, self._model, uploads)

    def _ask_auditor(self, request: Packet) -> list[Reply]:
        """One node plays every simulated auditor."""
        header = self._addressed(request).header
        requests = (
            Packet({**header, "auditor": k}, request.tensors)
            for k in range(self._experiment.auditors)
        )
        return [
            wire.ask(self._grid, self._auditor_node, AUDIT, each, self._timeout)
            for each in requests
        ]

    def _addressed(self, packet: Packet) -> Packet:
        return Packet({**packet.header, "workspace": str(self._workspace.path)}, packet.tensors)
