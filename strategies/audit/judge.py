"""How the server gets a verdict: from its own copy of the rule, or from the auditors."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from strategies.audit.divergence import DIVERGED
from strategies.audit.messages import Answer, AuditRequest
from strategies.audit.panel import merge, pull
from strategies.protocol.admission import admit_all
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Packet, RefusedError, Reply, printable
from strategies.protocol.spool import Spool
from strategies.protocol.updates import Admitted
from strategies.results import RoundResult
from strategies.rules import CannotAggregateError, Context, Rule
from strategies.rules.base import decide
from strategies.rules.composition import options_of
from strategies.rules.fedavg import FedAvg
from strategies.seeding import generator

AskAuditors = Callable[[Packet], Mapping[str, Reply]]

ROUNDS_WITHOUT_AUDITOR = 3


class AuditorLostError(RuntimeError):
    """The auditor gave no valid verdict for several rounds in a row, or its training diverged."""


@dataclass
class Judge:
    rule: Rule
    seed: int = 0
    """Of all the server's draws. In deployment it is a secret."""
    observe: bool = False
    """Log the rule's verdicts, but average every admitted update."""
    unaudited_rounds: int = field(default=0, init=False)

    @property
    def has_auditor(self) -> bool:
        return self.rule.needs.root

    def admit(
        self, replies: Iterable[tuple[int, Reply]], model: GlobalModel, spool: Spool | None
    ) -> Admitted:
        return admit_all(replies, model, spool=spool)

    def audit(
        self, round_: int, updates: Admitted, ask: AskAuditors, result: RoundResult
    ) -> Answer:
        """Notes in `result` how each device and auditor fared."""
        try:
            self.rule.check_count(len(updates))
            if self.has_auditor:
                answer = self._outsourced(round_, updates, ask, result)
            else:
                answer = self._own(self.rule, round_, updates, result)
            result.record(updates.devices, answer.verdict)
            left_out = [
                d for d, p in zip(updates.devices, answer.buffers_pass, strict=True) if not p
            ]
            result.remark(left_out, "its buffers are far from the auditor's, and were left out")
        except (CannotAggregateError, AuditorLostError) as obstacle:
            if not self.observe:
                raise
            result.explain_unjudged(printable(obstacle))
        if self.observe:
            result.weigh_equally(updates.devices)
            return self._own(FedAvg(), round_, updates, result)
        return answer

    def _own(self, rule: Rule, round_: int, updates: Admitted, result: RoundResult) -> Answer:
        model, draws = result.model, generator(self.seed, "rule", round_)
        context = Context(updates.devices, round_, model.weights, model.layout, draws)
        verdict, step = decide(rule, updates, context)
        return Answer(verdict, [True] * len(updates), step)

    def _outsourced(
        self, round_: int, updates: Admitted, ask: AskAuditors, result: RoundResult
    ) -> Answer:
        request = AuditRequest(round_, self.rule.name, result.model, updates.packets)
        packet = request.pack()
        replies = ask(packet)
        result.bytes_to_auditor = packet.size * len(replies)
        result.bytes_from_auditor = sum(r.size for r in replies.values() if isinstance(r, Packet))
        answers, failures = {}, dict.fromkeys(replies, "")
        for name, reply in replies.items():
            try:
                answers[name] = request.read_answer(reply, self.rule.needs.returns_step)
            except RefusedError as error:
                failures[name] = printable(error)
        result.auditor_failures = list(failures.values())
        self._require_majority(failures)
        result.verdicts = {
            name: r.header
            for name, r in replies.items()
            if name in answers and isinstance(r, Packet)
        }
        result.warnings = self._other_options(result.verdicts)
        if len(replies) > 1:
            absent = [None] * len(updates)
            pulls = [pull(answers[n].verdict).tolist() if n in answers else absent for n in replies]
            result.pulls = dict(zip(updates.devices, zip(*pulls, strict=True), strict=True))
        return merge(list(answers.values()))

    def _require_majority(self, failures: Mapping[str, str]) -> None:
        causes = list(filter(None, failures.values()))
        if 2 * len(causes) >= len(failures):
            raise self._without_verdict("; ".join(dict.fromkeys(causes)))
        self.unaudited_rounds = 0

    def _without_verdict(self, cause: str) -> Exception:
        self.unaudited_rounds += 1
        is_last = self.unaudited_rounds >= ROUNDS_WITHOUT_AUDITOR
        if DIVERGED in cause:
            kind = AuditorLostError if is_last else CannotAggregateError
            return kind(f"the training diverged: {DIVERGED}")
        if is_last:
            return AuditorLostError(
                f"the auditor gave no valid verdict for {ROUNDS_WITHOUT_AUDITOR} rounds "
                f"in a row, last because: {cause}"
            )
        return CannotAggregateError(f"no valid verdict from the auditor: {cause}")

    def _other_options(self, verdicts: Mapping[str, Mapping[str, object]]) -> list[str]:
        """An auditor takes no options from the server."""
        own = options_of(self.rule)
        return [
            f"{name} runs {self.rule.name} with [{printable(theirs)}], so the server's options "
            f"[{own}] have no effect; give both the same"
            for name, header in verdicts.items()
            if (theirs := header.get("options")) != own
        ]
