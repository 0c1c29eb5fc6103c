"""Real nodes. Who is a device, and who audits, is decided by their keys."""

import math
import secrets
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from flwr.app import MessageType
from flwr.serverapp import Grid

from floa_app.deploy import pieces
from floa_app.deploy.keys import as_flower_stores_it
from floa_app.deploy.live import Live
from floa_app.deploy.party import FIGURES, Member, Party
from floa_app.deploy.trouble import Trouble
from floa_app.runs.loop import Run
from floa_app.runs.panels import Panel, Panels
from strategies.audit import signing
from strategies.flower import wire
from strategies.flower.exchange import exchange_packets
from strategies.flower.nodes import AUDIT
from strategies.flower_internals.gate import ReplyLimit
from strategies.flower_internals.local_grid import LocalGrid
from strategies.flower_internals.shelf import Shelf
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import PROTOCOL_VERSION, Failure, Packet, Reply
from strategies.protocol.spool import Spool

Key = TypeVar("Key")

_GRACE = 60.0  # seconds that the first round waits for the rest, once a quorum is there
_BUDGET, _GATHER, _EVALUATE = "query.budget", "query.gather", "query.evaluate"
_PHASES = {
    _BUDGET: "starting",
    MessageType.TRAIN: "training",
    _GATHER: "auditing",
    AUDIT: "auditing",
    _EVALUATE: "evaluating",
}
_MANY = 100  # the status lags a tenth of a second for so many that are awaited
# A node of format version 1 knows of no other release, and takes its agreement for other settings.
_OF_ANOTHER_RELEASE = "this node's settings.toml or schema.json differs from the server's"


class DeployedNodes:
    """It writes nothing into the run's folder before `begin`."""

    def __init__(self, run: Run, party: Party, grid: Grid, audited: bool) -> None:
        self._run, self._party, self._grid = run, party, LocalGrid(grid, Shelf(party.folder))
        self._audited, self._live = audited, Live(party.folder)
        self.spool = Spool(party.folder / "flwr")
        record = run.folder.read_json("run.json") if run.folder.exists() else {}
        self._rewinds: list[int] = record.get("rewinds", [])
        self._panels = Panels.of(record if audited else {})
        model = run.experiment.initial_model.pack()
        self._limit = ReplyLimit.for_model(model.size, len(model.tensors))
        models = run.experiment.protocol.reply_models
        self._auditors_limit = ReplyLimit.for_model(models * model.size, len(model.tensors))
        self._auditors_limit.write(party.folder)
        self._round = 0
        self._patience = _GRACE
        self._auditors: dict[str, Member] = {}
        self._device_nodes: dict[int, int] = {}
        self._names: dict[int, str] = {}
        """By node id."""

    def begin(self) -> None:
        """Note the round from which the run goes on, so that the nodes go back to it too."""
        self._round = len(self._run.lines)
        self._rewinds.append(self._round)
        self._run.folder.note({**self._panels.as_record(), "rewinds": self._rewinds})

    def budgets(self, most: int) -> tuple[dict[int, int], float]:
        """For how many rounds each device says it can pay, and the highest ε that any has spent.

        A device that does not say counts as able to pay for `most`.
        """
        self._await_quorum()
        members = self._party.roster().active("device").values()
        left, highest = {member.device: most for member in members}, 0.0
        folder = self._run.folder
        run = folder.experiment_id if folder.exists() else ""
        query = Packet({"agreement": self._party.agreement, "rounds": most, "experiment": run})
        for device, reply in self._exchange(_BUDGET, query, self._device_nodes):
            told = reply.header if isinstance(reply, Packet) else {}
            if type(told.get("rounds-left")) is int:
                left[device] = told["rounds-left"]
            if type(told.get("epsilon")) is float and told["epsilon"] > highest:
                highest = told["epsilon"]
        return left, highest

    def devices(self) -> Sequence[int]:
        """Those that are connected, once a round can start."""
        self._await_quorum()
        self._record_auditors()
        return list(self._device_nodes)

    def _await_quorum(self) -> None:
        """Wait until enough devices and most auditors are connected."""
        said, ready, settings = "", math.inf, self._run.settings
        self.spool.clear()
        while True:
            roster = self._party.roster()
            members, self._auditors = roster.active("device"), roster.active("auditor")
            online = self._online(members | self._auditors)
            devices = {members[name].device: id_ for name, id_ in online.items() if name in members}
            auditors = len(online) - len(devices)
            fewest = max(settings.defence.quorum, self._run.experiment.protocol.fewest)
            can_start = len(devices) >= fewest and self._can_audit(auditors)
            self._live.update(
                {
                    "phase": "starting" if can_start else "waiting",
                    "connected": sorted(online),
                    "awaited": [],
                }
            )
            if can_start:
                ready = min(ready, time.monotonic())
                everyone = len(online) == len(members) + len(self._auditors)
                if everyone or time.monotonic() - ready >= self._patience:
                    self._patience, self._device_nodes = 0, devices
                    return
            status = f"Waiting: {len(devices)} devices and {auditors} auditors are connected"
            if status != said:
                self._run.display.say(said := status)
            time.sleep(1)

    def _can_audit(self, connected: int) -> bool:
        if not self._audited:
            return True
        # Before the first round, some may not have joined yet.
        needed = len(self._panels.all[0].keys) or self._run.settings.defence.num_auditors
        has_majority = 2 * connected > len(self._auditors) or self._run.settings.defence.observe
        return len(self._auditors) >= needed and has_majority

    def _record_auditors(self) -> None:
        if not self._audited:
            return
        keys = {name: member.signing_key for name, member in self._auditors.items()}
        endorsed = {name: m.endorsement for name, m in self._auditors.items() if m.endorsement}
        panels = self._panels.followed_by(Panel(self._round + 1, keys, endorsed))
        if panels != self._panels:
            self._run.folder.note(panels.as_record())
            self._panels = panels

    def collect(
        self, round_: int, model: GlobalModel, selected: Sequence[int]
    ) -> Iterator[tuple[int, Reply]]:
        self._round, nodes = round_, {device: self._device_nodes[device] for device in selected}
        yield from self._exchange(MessageType.TRAIN, self._stamped(model.pack()), nodes)
        # A device that was revoked during the round has no say in it.
        active = {member.device for member in self._party.roster().active("device").values()}
        yield from ((device, Failure("revoked")) for device in selected if device not in active)

    def audit(self, request: Packet) -> Mapping[str, Reply]:
        return self._ask_auditors(AUDIT, request)

    def evaluate(self, model: GlobalModel) -> dict[str, Any]:
        """The median of what the auditors measure on their root data, as `root-loss` and so on."""
        replies = self._ask_auditors(_EVALUATE, model.pack())
        reports = [r.header.get("evaluation") for r in replies.values() if isinstance(r, Packet)]
        medians = {}
        for name in (f"root-{figure}" for figure in FIGURES):
            values = [report.get(name) for report in reports if isinstance(report, dict)]
            numbers = [value for value in values if isinstance(value, float)]
            finite = list(filter(math.isfinite, numbers))
            if numbers:
                diverged = 2 * len(finite) < len(numbers)
                medians[name] = math.nan if diverged else statistics.median(finite)
        return medians

    def _online(self, members: Mapping[str, Any]) -> dict[str, int]:
        """The node ids of those members that are connected, by name."""
        nodes = {node.public_key: node.node_id for node in self._grid.get_nodes()}
        keys = {name: as_flower_stores_it(member.node_key) for name, member in members.items()}
        online = {name: nodes[key] for name, key in keys.items() if key in nodes}
        self._names |= {id_: name for name, id_ in online.items()}
        return online

    def _stamped(self, packet: Packet) -> Packet:
        run = self._run
        envelope = {
            "version": PROTOCOL_VERSION,
            "round": (round_ := max(1, self._round)),
            "committed": round_ - 1,
            "nonce": packet.header.get("nonce", secrets.token_hex(16)),
            "experiment": run.folder.experiment_id,
            "agreement": self._party.agreement,
            "checkpoints": run.checkpoints.rounds(),
            "rewinds": self._rewinds,
            "log-hash": run.head.hash,
        }
        return packet.with_header(envelope)

    def _exchange(
        self, kind: str, request: Packet, nodes: Mapping[Key, int]
    ) -> Iterator[tuple[Key, Reply]]:
        content, timeout = wire.to_content(request), self._run.settings.run.round_timeout
        # The time to live keeps a node that comes back from working through old requests. It
        # also has to cover the time that sending them takes.
        requests = {
            key: wire.request(content, node, kind, self._round, ttl=1.25 * timeout + 1)
            for key, node in nodes.items()
        }
        awaited = {key: self._names[node] for key, node in nodes.items()}
        self._live.update({"phase": _PHASES[kind], "awaited": sorted(awaited.values())})
        limit = self._auditors_limit if kind == AUDIT else self._limit
        for key, reply in exchange_packets(self._grid, requests, timeout, limit.size):
            del awaited[key]
            self._live.update({"awaited": sorted(awaited.values())}, len(awaited) // _MANY / 10)
            is_other = isinstance(reply, Failure) and reply.reason.endswith(_OF_ANOTHER_RELEASE)
            yield key, Failure(f"the node failed: {Trouble.RELEASE}") if is_other else reply

    def _ask_auditors(self, kind: str, packet: Packet) -> dict[str, Reply]:
        request = self._stamped(packet)
        nodes, replies = self._online(self._auditors), dict[str, Reply]()
        first, rest = pieces.split(request)
        for piece in first:
            for name, reply in self._exchange(_GATHER, piece, dict(nodes)):
                if isinstance(reply, Failure):
                    replies[name] = reply
                    del nodes[name]
            self.spool.release()
        replies |= self._exchange(kind, rest, nodes)
        bound_to = signing.binding(request, self.spool)
        return {
            name: signing.authentic(
                replies.get(name, Failure("not connected")), bound_to, member.signing_key
            )
            for name, member in self._auditors.items()
        }
