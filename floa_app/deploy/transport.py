"""Real nodes, as a round sees them. Who is a device, and who audits, is decided by their keys."""

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence

from flwr.app import MessageType

from floa_app.deploy import pieces
from floa_app.deploy.briefing import ANSWERS, Briefing
from floa_app.deploy.link import GATHER, Link
from floa_app.deploy.party import RETRAINING_FILE, Member
from floa_app.runs.loop import Run
from floa_app.runs.panels import Panel, Panels
from strategies.audit import signing
from strategies.flower.nodes import AUDIT
from strategies.flower_internals.gate import ReplyLimit
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import PROTOCOL_VERSION, Failure, Packet, Reply
from strategies.protocol.spool import Spool
from strategies.rules import Rule
from strategies.rules.memory import without_devices


class DeployedNodes:
    """It writes nothing into the run's folder before `begin`."""

    def __init__(self, run: Run, link: Link, briefing: Briefing) -> None:
        self._run, self.link, self.briefing = run, link, briefing
        self._audited, folder = run.experiment.make_server().judge.has_auditor, link.party.folder
        self.spool = Spool(folder / "flwr")
        record = run.folder.read_json("run.json") if run.folder.exists() else {}
        self._rewinds: list[int] = record.get("rewinds", [])
        self._panels = Panels.of(record if self._audited else {})
        model = run.experiment.initial_model.pack()
        self._limit = ReplyLimit.for_model(model.size, len(model.tensors))
        size = run.experiment.protocol.reply_models * model.size
        self._auditors_limit = ReplyLimit.for_model(size, len(model.tensors))
        most = max(size, ANSWERS.size if run.settings.data.survey else 0)
        ReplyLimit.for_model(most, len(model.tensors)).write(folder)
        self._auditors: dict[str, Member] = {}
        self._names: dict[int, str] = {}
        """Of the devices that can train, by number."""
        self._rule: Rule | None = None
        self._logged: set[str] = set()
        self.reinstated: dict[int, str] = {}
        """The fresh starts of this round, by device."""

    def begin(self, rule: Rule) -> None:
        """Note the round from which the run goes on, so that the nodes go back to it too.

        `rule` is the server's own, which forgets a device that is reinstated.
        """
        self._rule, self.link.round = rule, len(self._run.lines)
        self._rewinds.append(self.link.round)
        self._run.folder.note({**self._panels.as_record(), "rewinds": self._rewinds})
        self._note_fresh_starts(self._run.folder.lines("audit.jsonl"))
        if self.link.round < self._run.settings.run.num_server_rounds:
            self.await_quorum()
        else:
            self.link.wait_until(lambda *_: True)

    def note_round(self, lines: Sequence[Mapping[str, object]]) -> None:
        """Take in a round's lines of the audit log."""
        self._note_fresh_starts(lines)
        self.briefing.note_round(lines, self._run.lines[-1]["skipped"])

    def _note_fresh_starts(self, lines: Iterable[Mapping[str, object]]) -> None:
        self._logged |= {str(line["reinstated"]) for line in lines if "reinstated" in line}

    def devices(self) -> Sequence[int]:
        """Those that are connected and in order, once a round can start."""
        self.await_quorum()
        self._record_auditors()
        run, members = self._run.folder.experiment_id, self.link.party.roster().active("device")
        fresh = (own for own in members.values() if own.reinstated.startswith(run))
        self.reinstated = {
            own.device: own.reinstated for own in fresh if own.reinstated not in self._logged
        }
        if self.reinstated and self._rule:
            self._rule.load_state_dict(without_devices(self._rule.state_dict(), self.reinstated))
        return list(self._names)

    def present(self, even_held_back: bool = False) -> list[str]:
        """The devices that are connected now. Each has had the proposal, and any notice."""
        cleared = self.briefing.cleared(online := self.link.online("device"))
        self.briefing.hand_out_proposal([*online, *self.link.online("auditor")])
        return online if even_held_back else cleared

    def await_quorum(self) -> None:
        """Wait until enough devices are connected and in order, and most auditors are there."""
        self.spool.clear()
        fewest = max(self._run.settings.defence.quorum, self._run.experiment.protocol.fewest)
        self.link.wait_until(
            lambda devices, auditors: len(devices) >= fewest and self._can_audit(auditors)
        )
        while len(cleared := self.present()) < fewest:
            self.link.pause(
                f"Waiting: {len(cleared)} devices are in order, and a round needs {fewest}"
            )
        members = self.link.party.roster().active("device")
        self._names = {members[name].device: name for name in cleared if name in members}

    def _can_audit(self, connected: Sequence[str]) -> bool:
        spec, self._auditors = (
            self._run.settings.defence,
            self.link.party.roster().active("auditor"),
        )
        if not self._audited:
            return bool(connected) or not spec.cleanse
        # Before the first round, some may not have joined yet.
        needed = len(self._panels.all[0].keys) or spec.num_auditors
        has_majority = 2 * len(connected) > len(self._auditors) or spec.observe
        return len(self._auditors) >= needed and has_majority

    def _record_auditors(self) -> None:
        if not self._audited:
            return
        keys = {name: member.signing_key for name, member in self._auditors.items()}
        endorsed = {name: m.endorsement for name, m in self._auditors.items() if m.endorsement}
        panels = self._panels.followed_by(Panel(self.link.round + 1, keys, endorsed))
        if panels != self._panels:
            self._run.folder.note(panels.as_record())
            self._panels = panels

    def collect(
        self, round_: int, model: GlobalModel, selected: Sequence[int]
    ) -> Iterator[tuple[int, Reply]]:
        self.link.round, devices = round_, {self._names[device]: device for device in selected}
        request = self.stamped(model.pack())
        for name, reply in self.link.ask(MessageType.TRAIN, request, devices, self._limit):
            yield devices[name], reply
        # A device that was revoked during the round has no say in it.
        active = {member.device for member in self.link.party.roster().active("device").values()}
        yield from ((device, Failure("revoked")) for device in selected if device not in active)

    def audit(self, request: Packet) -> Mapping[str, Reply]:
        fresh = {"reinstated": sorted(self.reinstated)} if self.reinstated else {}
        return self.ask_auditors(AUDIT, request.with_header(fresh))

    def stamped(self, packet: Packet) -> Packet:
        """With what every request of a run says about that run."""
        run, party = self._run, self.link.party
        envelope = {
            "version": PROTOCOL_VERSION,
            "round": (round_ := max(1, self.link.round)),
            "committed": round_ - 1,
            "nonce": packet.header.get("nonce", secrets.token_hex(16)),
            "experiment": run.folder.experiment_id,
            "agreement": party.agreement,
            "checkpoints": run.checkpoints.rounds(),
            "rewinds": self._rewinds,
            "log-hash": run.head.hash,
            "start": self.briefing.start,
            "retrains": (party.folder / RETRAINING_FILE).exists(),
        }
        return packet.with_header(envelope)

    def ask_auditors(self, kind: str, packet: Packet) -> dict[str, Reply]:
        """Each auditor's reply, or a failure unless it has signed it for this very request."""
        request, link = self.stamped(packet), self.link
        auditors = self._auditors or link.party.roster().active("auditor")
        names = [own for own in link.online("auditor") if own in auditors]
        replies = dict[str, Reply]()
        first, rest = pieces.split(request)
        for piece in first:
            for name, reply in link.ask(GATHER, piece, list(names)):
                if isinstance(reply, Failure):
                    replies[name] = reply
                    names.remove(name)
            self.spool.release()
        replies |= link.ask(
            kind, rest, names, self._auditors_limit if kind == AUDIT else self._limit
        )
        bound_to = signing.binding(request, self.spool)
        return {
            name: signing.authentic(
                replies.get(name, Failure("not connected")), bound_to, member.signing_key
            )
            for name, member in auditors.items()
        }
