"""A round with real nodes. Who is a device, and who audits, is decided by their keys."""

import math
import secrets
import statistics
import time
from collections.abc import Mapping
from typing import Any

from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from floa_app.deploy.keys import as_flower_stores_it
from floa_app.deploy.party import Party
from floa_app.errors import InputError
from floa_app.runs.loop import Run
from floa_app.training.state import MemoryStore
from strategies.audit import signing
from strategies.flower import wire
from strategies.flower.strategy import AUDIT
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import PROTOCOL_VERSION, Failure, Packet, Reply
from strategies.results import RoundResult
from strategies.sampling import select_devices

_GRACE = 60.0  # seconds that the first round waits for the rest, once a quorum is there
_SPARE_BYTES = 1 << 22


class DeployedEngine:
    def __init__(self, run: Run, party: Party, grid: Grid) -> None:
        self.store, self.aggregator = MemoryStore(), run.experiment.make_aggregator()
        self._run, self._party, self._grid = run, party, grid
        self._auditors = party.roster().active("auditor")
        keys = {name: member.signing_key for name, member in self._auditors.items()}
        record = run.folder.read_json("run.json")
        if (record.get("auditor-keys") or keys) != keys:
            raise InputError("the auditors are not those that this run began with; start a new run")
        self._rewinds = [*record.get("rewinds", []), len(run.lines)]
        run.folder.note(
            {
                "auditor-keys": keys if self.aggregator.rule.needs_root else {},
                "rewinds": self._rewinds,
            }
        )
        self._round = len(run.lines)
        self._patience = _GRACE
        self._verdicts: dict[str, Mapping[str, Any]] = {}

    def play(self, round_: int, model: GlobalModel) -> RoundResult:
        self._round, self._verdicts = round_, {}
        settings, online = self._run.settings, self._await_quorum()
        selected = select_devices(
            list(online), settings.fraction_train, settings.seed, round_, settings.quorum
        )
        replies = self._exchange(
            MessageType.TRAIN, self._stamped(model.pack()), {k: online[k] for k in selected}
        )
        # A device that was revoked during the round has no say in it.
        active = {member.device for member in self._party.roster().active("device").values()}
        replies = {k: reply if k in active else Failure("revoked") for k, reply in replies.items()}
        result = self.aggregator.aggregate(round_, model, replies, self._ask_auditors)
        if any(record.score is not None for record in result.records):
            valid = [
                name
                for name, why in zip(self._auditors, result.auditor_failures, strict=False)
                if not why
            ]
            result.signed_verdicts = {name: self._verdicts[name] for name in valid}
        return result

    def evaluate(self, model: GlobalModel) -> dict[str, Any]:
        """The median of what the auditors measure on their root data."""
        replies = self._ask("query.evaluate", model.pack())
        reports = [r.header.get("evaluation") for r in replies.values() if isinstance(r, Packet)]
        medians = {}
        for name in ("accuracy", "r2", "loss"):
            values = [report.get(name) for report in reports if isinstance(report, dict)]
            if numbers := [v for v in values if isinstance(v, float) and math.isfinite(v)]:
                medians[name] = statistics.median(numbers)
        return medians

    def _online(self, role: str) -> dict[str, int]:
        """The node ids of the roster's members that are connected, by name."""
        nodes = {node.public_key: node.node_id for node in self._grid.get_nodes()}
        keys = {
            name: as_flower_stores_it(m.node_key)
            for name, m in self._party.roster().active(role).items()
        }
        return {name: nodes[key] for name, key in keys.items() if key in nodes}

    def _await_quorum(self) -> dict[int, int]:
        """Node ids by device, once enough devices and most auditors are connected."""
        needs_auditors = self.aggregator.rule.needs_root and not self._run.settings.observe
        said, ready = "", math.inf
        while True:
            roster, devices, auditors = (
                self._party.roster(),
                self._online("device"),
                self._online("auditor"),
            )
            if len(devices) >= self._run.settings.quorum and (
                not needs_auditors or 2 * len(auditors) > len(self._auditors)
            ):
                ready = min(ready, time.monotonic())
                everyone = len(devices) + len(auditors) == len(roster.active("device")) + len(
                    self._auditors
                )
                if everyone or time.monotonic() - ready >= self._patience:
                    self._patience = 0
                    return {
                        roster.members[name].device: node
                        for name, node in devices.items()
                        if name in roster.members
                    }
            if said != (
                status
                := f"Waiting: {len(devices)} devices and {len(auditors)} auditors are connected"
            ):
                self._run.display.say(said := status)
            time.sleep(1)

    def _stamped(self, packet: Packet) -> Packet:
        run = self._run
        envelope = {
            "version": PROTOCOL_VERSION,
            "round": self._round,
            "committed": self._round - 1,
            "nonce": secrets.token_hex(16),
            "experiment": run.folder.experiment_id,
            "agreement": self._party.agreement,
            "checkpoints": run.checkpoints.rounds(),
            "rewinds": self._rewinds,
            "log-hash": run.head.hash,
        }
        return Packet({**envelope, **packet.header}, packet.tensors)

    def _exchange(self, kind: str, request: Packet, nodes: Mapping[Any, int]) -> dict[Any, Reply]:
        content, timeout = wire.to_content(request), self._run.settings.round_timeout
        # The time to live keeps a node that comes back from working through old requests.
        messages = [
            Message(content, node, kind, ttl=timeout + 1, group_id=str(self._round))
            for node in nodes.values()
        ]
        limit = self._run.experiment.initial_model.pack().size + _SPARE_BYTES
        arrived = {
            m.metadata.src_node_id: wire.read_reply(m, limit)
            for m in wire.send(self._grid, messages, timeout)
        }
        return {key: arrived.get(node, wire.NO_REPLY) for key, node in nodes.items()}

    def _ask(self, kind: str, packet: Packet) -> dict[str, Reply]:
        request = self._stamped(packet)
        replies, bound_to = (
            self._exchange(kind, request, self._online("auditor")),
            signing.binding(request),
        )
        return {
            name: signing.authentic(
                replies.get(name, Failure("not connected")), bound_to, member.signing_key
            )
            for name, member in self._auditors.items()
        }

    def _ask_auditors(self, request: Packet) -> list[Reply]:
        replies = self._ask(AUDIT, request)
        self._verdicts = {
            name: reply.header for name, reply in replies.items() if isinstance(reply, Packet)
        }
        return list(replies.values())
