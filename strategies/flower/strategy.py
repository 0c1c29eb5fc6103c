"""The Flower strategy that wraps a rule."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from logging import INFO, WARNING

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from strategies import rules
from strategies.audit.judge import Judge
from strategies.audit.protocol import Clear
from strategies.findings import UNSEEN, Finding
from strategies.flower import wire
from strategies.flower.guarded_grid import GuardedGrid, matched
from strategies.flower.nodes import Nodes
from strategies.flower.private_mod import DIRECTIONS
from strategies.flower.wrapped import Wrapped
from strategies.flower_internals.grids import is_flowers_own, is_simulation
from strategies.flower_internals.privacy_wrappers import refuse_privacy_wrappers
from strategies.private.contributors import FEWEST
from strategies.private.keys import KeyFolder
from strategies.private.protocol import Private
from strategies.protocol.global_model import GlobalModel
from strategies.results import RoundResult
from strategies.round import Server, Transport, play_round
from strategies.rules.base import require
from strategies.rules.updates import MOST_DIRECTIONS
from strategies.sampling import round_size, select_devices
from strategies.seeding import secret_seed


class RobustStrategy(Strategy):
    """Aggregate by a rule, after checking each reply on its own. One node is one device.

    Clients get `arrays` and `config` as from Flower's `FedAvg`, and reply with their weights.
    After each round, `last_round.records` says how each device fared. With `fl-oa-cone`,
    `findings` says by node id whether it is `ok`, `unclear` or `suspect`, and why; each change
    is logged.

    Args:
        rule: A rule's name, or a rule such as `strategies.rules.build("fl-oa", kappa=0.2)`.
            By name, a rule that takes f assumes the largest minority of attackers that it can bear.
        around: One of Flower's strategies, such as `FedAdam(...)`. It samples the nodes, makes
            their messages, steps from the rule's result, and aggregates the metrics.
        auditor: The id of the node that holds the root data, which is never asked to train or
            evaluate. In a simulation, `find_auditor` gives it.
        fraction_train: The share of the devices that train in each round.
        fraction_evaluate: The share that evaluate. Each metric is their median.
        min_available_nodes: How many devices must be connected before a round starts.
        server_learning_rate: The factor on the rule's step.
        buffers: Arrays that are not trained, besides BatchNorm statistics and integers.
        audit_timeout: Seconds to wait for a verdict.
        quorum: A round with fewer admitted updates leaves the model as it is. Above 1, so does a
            round in which the auditor trusts only one.
        observe: Score the updates, but average them all, to try the audit without risk.
        seed: Seeds the selection of devices, and rules that draw at random. By default it is 0
            in a simulation, and a fresh secret in deployment.
        private: Take only masked updates, from clients with `private_mod`. It needs an auditor.
        fewest_contributors: With `private`, refuse a step that fewer devices carry.
    """

    def __init__(
        self,
        rule: str | rules.Rule = "fl-oa",
        *,
        around: Strategy | None = None,
        auditor: int | None = None,
        fraction_train: float = 1.0,
        fraction_evaluate: float = 0.0,
        min_available_nodes: int = 2,
        server_learning_rate: float = 1.0,
        buffers: Collection[str] = (),
        audit_timeout: float = 600.0,
        quorum: int = 1,
        observe: bool = False,
        seed: int | None = None,
        private: bool = False,
        fewest_contributors: int = FEWEST,
    ) -> None:
        rule = rules.for_an_app(rule)
        require(
            auditor is not None or not rule.needs_root,
            f"{rule.name} needs root data: pass auditor=<node id>",
        )
        require(0 < fraction_train <= 1, "fraction_train must be above 0 and at most 1")
        require(0 <= fraction_evaluate <= 1, "fraction_evaluate must be between 0 and 1")
        require(0 < server_learning_rate < math.inf, "server_learning_rate must be above 0")
        require(
            around is None or (fraction_train, fraction_evaluate) == (1, 0),
            "the strategy in around= samples the nodes, so give the fractions to it",
        )
        self._keys = KeyFolder() if private else None
        protocol = Private(self._keys, fewest_contributors) if self._keys else Clear()
        protocol.check_rule(rule)
        if private:
            require(auditor is not None, "private needs an auditor: pass auditor=<node id>")
            require(not observe, "the masks of a private round open for the rule's sum alone")
        self._wrapped = None if around is None else Wrapped(around, auditor)
        self.last_round: RoundResult | None = None
        self.findings: dict[int, Finding] = {}
        judge = Judge(rule, seed or 0, observe, protocol)
        self._server = Server(
            judge, fraction_train, quorum=quorum, learning_rate=server_learning_rate
        )
        self._nodes = Nodes(auditor, min_available_nodes, audit_timeout, protocol.reply_models)
        self._transport: Transport = self._nodes
        self._secret = secret_seed() if seed is None else seed
        self._fraction_evaluate = fraction_evaluate
        self._buffers = buffers
        self._device = torch.device("cpu")
        self._asked: dict[int, Message] = {}
        self._evaluating: dict[int, Message] = {}
        self._warned: set[str] = set()
        self._directions: int | None = None
        """The most that a private auditor has asked for. Devices count by it."""

    def summary(self) -> None:
        """Log the rule and the auditor."""
        log(INFO, "\t├──> Rule: %s", self._server.judge.rule.name)
        log(INFO, "\t└──> Auditor: %s", self._nodes.auditor)

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Flower's loop, in which `timeout` holds for each reply on its own."""
        rest = num_rounds, timeout, train_config, evaluate_config, evaluate_fn
        # A grid of the user's own making keeps its own `send_and_receive`.
        guarded = GuardedGrid(grid) if is_flowers_own(grid) else grid
        return super().start(guarded, initial_arrays, *rest)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """The round's training requests, for a sample of the nodes that leaves out the auditor."""
        refuse_privacy_wrappers()
        state, rule = arrays.to_torch_state_dict(), self._server.judge.rule
        self._types = {name: tensor.dtype for name, tensor in state.items()}
        self._model = GlobalModel.of(state, self._buffers).to(self._device)
        rule.check_layout(self._model.layout)
        if self._keys:
            self._keys.run = str(grid.run.run_id)
            told = MOST_DIRECTIONS if self._directions is None else self._directions
            config = ConfigRecord({**config, DIRECTIONS: told})
        devices = self._connect(grid)
        if self._wrapped:
            self._asked = self._wrapped.requests("train", server_round, arrays, config, grid)
            return self._nodes.adopt(self._asked)
        if server_round == 1:
            rule.check_count(round_size(len(devices), self._server.fraction_train))
        # Flower wants the requests now. `play_round` makes the same selection from the same draws.
        selected = self._server.select(devices, server_round)
        content = _content(server_round, arrays, config)
        return self._nodes.requests(server_round, self._model, selected, content)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Admit, judge and combine the replies. The arrays are None if the model stays as it is."""
        self._nodes.deliver(replies := list(replies) if self._wrapped else replies)
        result = play_round(self._server, self._transport, server_round, self._model)
        self.last_round = result
        if result.directions is not None:
            self._directions = max(self._directions or 0, result.directions)
        self._log_round(server_round, result)
        metrics = MetricRecord(
            {
                "selected": len(result.records),
                "trusted": sum(record.weight > 0 for record in result.records),
                "auditor-bytes": result.bytes_to_auditor + result.bytes_from_auditor,
            }
        )
        if self._wrapped:
            trusted = {record.device for record in result.records if record.weight > 0}
            arrived = (own for node, own in matched(self._asked, replies) if node in trusted)
            contents = [own for own in arrived if isinstance(own, RecordDict)]
            metrics = MetricRecord({**self._wrapped.metrics("train", contents), **metrics})
        if result.skipped:
            return None, metrics
        state = result.model.state_dict()
        if self._wrapped:
            request = next(iter(self._asked.values()))
            stepped = self._wrapped.step(server_round, self._as_arrays(state), request)
            if stepped is None:
                return None, metrics
            # An optimiser would move buffers too, and could make a variance negative.
            state = {**stepped.to_torch_state_dict(), **result.model.buffers}
        return self._as_arrays(state), metrics

    def _as_arrays(self, state: Mapping[str, torch.Tensor]) -> ArrayRecord:
        return ArrayRecord({name: state[name].to(own) for name, own in self._types.items()})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Requests to evaluate, if `fraction_evaluate` or the strategy in `around` wants any."""
        if self._wrapped:
            self._evaluating = self._wrapped.requests(
                "evaluate", server_round, arrays, config, grid
            )
            return list(self._evaluating.values())
        if not self._fraction_evaluate:
            return []
        devices, content = self._connect(grid), _content(server_round, arrays, config)
        seed = self._server.judge.seed
        self._evaluating = {
            node: wire.request(content, node, MessageType.EVALUATE, server_round)
            for node in select_devices(devices, self._fraction_evaluate, seed, -server_round)
        }
        return list(self._evaluating.values())

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """The median of each metric that most replies have, or what `around` makes of them."""
        reported = defaultdict(list)
        if self._evaluating:
            arrived = [found for _, found in matched(self._evaluating, replies)]
        else:  # a subclass made the requests
            arrived = [reply.content for reply in replies if reply.has_content()]
        answers = [content for content in arrived if isinstance(content, RecordDict)]
        if self._wrapped:
            return self._wrapped.metrics("evaluate", answers) or None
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

    def _connect(self, grid: Grid) -> list[int]:
        if not is_simulation(grid):
            self._server.judge.seed = self._secret
        self._nodes.connect(grid)
        return list(self._nodes.devices())

    def _log_round(self, server_round: int, result: RoundResult) -> None:
        for record in result.records:
            if record.score is None and record.reason != result.skipped:
                log(WARNING, "Refused node %d: %s", record.device, record.reason)
        if result.skipped:
            log(WARNING, "Round %d leaves the model as it is: %s", server_round, result.skipped)
        for node, finding in result.findings.items():
            if finding == UNSEEN and node in self.findings:
                continue
            if finding.kind != self.findings.get(node, UNSEEN).kind:
                log(
                    WARNING if finding.kind == "suspect" else INFO,
                    "Node %d: %s; %s",
                    node,
                    *finding,
                )
            self.findings[node] = finding
        for warning in set(result.warnings) - self._warned:
            log(WARNING, "%s", warning)
            self._warned.add(warning)


def _content(server_round: int, arrays: ArrayRecord, config: ConfigRecord) -> RecordDict:
    return RecordDict(
        {wire.ARRAYS: arrays, "config": ConfigRecord({**config, "server-round": server_round})}
    )
