"""The Flower strategy that wraps a rule."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from logging import INFO, WARNING

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from strategies import rules
from strategies.aggregator import Aggregator
from strategies.flower import wire
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Packet, Reply
from strategies.results import RoundResult
from strategies.rules.base import require
from strategies.sampling import round_size, select_devices

AUDIT = "query.audit"


class RobustStrategy(Strategy):
    """Aggregate by a rule, after checking each reply on its own. One node is one device.

    Clients get `arrays` and `config` as from Flower's `FedAvg`, and reply with their weights.
    After each round, `last_round.records` says how each device fared.

    Args:
        rule: A rule's name, or a rule such as `strategies.rules.build("fl-oa", kappa=0.2)`.
        auditor: The node that holds the root data. It is never asked to train or evaluate.
        fraction_train: The share of the devices that train in each round.
        fraction_evaluate: The share that evaluate. Each metric is their median.
        min_available_nodes: How many devices must be connected before a round starts.
        server_learning_rate: The factor on the rule's step.
        buffers: Arrays that are not trained, besides BatchNorm statistics and integers.
        audit_timeout: Seconds to wait for a verdict.
        quorum: A round with fewer admitted updates leaves the model as it is.
        observe: Score the updates, but average them all, to try the audit without risk.
        seed: Seeds the selection of devices, and rules that draw at random.
    """

    def __init__(
        self,
        rule: str | rules.Rule = "fl-oa",
        *,
        auditor: int | None = None,
        fraction_train: float = 1.0,
        fraction_evaluate: float = 0.0,
        min_available_nodes: int = 2,
        server_learning_rate: float = 1.0,
        buffers: Collection[str] = (),
        audit_timeout: float = 600.0,
        quorum: int = 1,
        observe: bool = False,
        seed: int = 0,
    ) -> None:
        rule = rules.build(rule) if isinstance(rule, str) else rule
        require(
            auditor is not None or not rule.needs_root,
            f"{rule.name} needs root data: pass auditor=<node id>",
        )
        require(0 < fraction_train <= 1, "fraction_train must be above 0 and at most 1")
        require(0 <= fraction_evaluate <= 1, "fraction_evaluate must be between 0 and 1")
        require(0 < server_learning_rate < math.inf, "server_learning_rate must be above 0")
        self.last_round: RoundResult | None = None
        self._aggregator = Aggregator(
            rule, server_learning_rate, seed, None, max(1, quorum), observe
        )
        self._auditor = auditor
        self._fraction_train = fraction_train
        self._fraction_evaluate = fraction_evaluate
        self._min_available_nodes = min_available_nodes
        self._buffers = buffers
        self._audit_timeout = audit_timeout
        self._selected: list[int] = []

    def summary(self) -> None:
        log(INFO, "\t├──> Rule: %s", self._aggregator.rule.name)
        log(INFO, "\t└──> Auditor: %s", self._auditor)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._grid = grid  # aggregate_train gets none, and has to reach the auditor
        state = arrays.to_torch_state_dict()
        self._types = {name: tensor.dtype for name, tensor in state.items()}
        self._model = GlobalModel.of(state, self._buffers)
        self._aggregator.rule.check_layout(self._model.layout)
        return self._train_messages(server_round, arrays, config)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        result = self.last_round = self._aggregate(server_round, replies)
        self._log_round(server_round, result)
        metrics = MetricRecord(
            {
                "selected": len(result.records),
                "trusted": sum(record.weight > 0 for record in result.records),
                "auditor-bytes": result.bytes_to_auditor + result.bytes_from_auditor,
            }
        )
        if result.skipped:
            return None, metrics
        state = result.model.state_dict()
        return ArrayRecord({name: state[name].to(t) for name, t in self._types.items()}), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not self._fraction_evaluate:
            return []
        seed = self._aggregator.seed
        nodes = select_devices(self._devices(grid), self._fraction_evaluate, seed, -server_round)
        return _broadcast(nodes, MessageType.EVALUATE, server_round, arrays, config)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        reported = defaultdict(list)
        answers = [reply.content for reply in replies if reply.has_content()]
        for content in answers:
            metrics = {k: v for r in content.metric_records.values() for k, v in r.items()}
            for name, value in metrics.items():
                if isinstance(value, int | float) and math.isfinite(value):
                    reported[name].append(value)
        medians = MetricRecord()
        for name, values in reported.items():
            if 2 * len(values) > len(answers):
                medians[name] = statistics.median(values)
        return medians or None

    def _devices(self, grid: Grid) -> list[int]:
        while True:
            nodes = [node for node in grid.get_node_ids() if node != self._auditor]
            if len(nodes) >= self._min_available_nodes:
                return nodes
            log(INFO, "Waiting for devices: %d of %d", len(nodes), self._min_available_nodes)
            time.sleep(1)

    def _train_messages(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord
    ) -> Iterable[Message]:
        devices = self._devices(self._grid)
        if server_round == 1:
            self._aggregator.rule.check_count(round_size(len(devices), self._fraction_train))
        seed = self._aggregator.seed
        self._selected = select_devices(devices, self._fraction_train, seed, server_round)
        return _broadcast(self._selected, MessageType.TRAIN, server_round, arrays, config)

    def _aggregate(self, server_round: int, replies: Iterable[Message]) -> RoundResult:
        uploads = self._uploads(server_round, replies)
        return self._aggregator.aggregate(server_round, self._model, uploads, self._ask_auditor)

    def _uploads(self, server_round: int, replies: Iterable[Message]) -> Mapping[int, Reply]:
        arrived = {reply.metadata.src_node_id: wire.read_reply(reply) for reply in replies}
        return {node: arrived.get(node, wire.NO_REPLY) for node in self._selected}

    def _ask_auditor(self, request: Packet) -> Reply | list[Reply]:
        assert self._auditor is not None
        return wire.ask(self._grid, self._auditor, AUDIT, request, self._audit_timeout)

    def _log_round(self, server_round: int, result: RoundResult) -> None:
        for record in result.records:
            if record.score is None and record.reason != result.skipped:
                log(WARNING, "Refused node %d: %s", record.device, record.reason)
        if result.skipped:
            log(WARNING, "Round %d leaves the model as it is: %s", server_round, result.skipped)


def _broadcast(
    nodes: Iterable[int], kind: str, server_round: int, arrays: ArrayRecord, config: ConfigRecord
) -> list[Message]:
    config = ConfigRecord({**config, "server-round": server_round})
    content = RecordDict({wire.ARRAYS: arrays, "config": config})
    return [Message(content, node, kind, group_id=str(server_round)) for node in nodes]
