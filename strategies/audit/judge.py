"""How the server gets a verdict: from its own copy of the rule, or from the auditors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from strategies.audit.divergence import DIVERGED
from strategies.audit.messages import Answer
from strategies.audit.protocol import AskAuditors, Clear, RoundProtocol
from strategies.protocol.packets import RefusedError, printable
from strategies.protocol.updates import Admitted
from strategies.results import RoundResult
from strategies.rules import CannotAggregateError, Context, Rule
from strategies.rules.base import decide
from strategies.rules.composition import options_of
from strategies.rules.fedavg import FedAvg
from strategies.rules.sizes import Sizes
from strategies.seeding import generator

ROUNDS_WITHOUT_AUDITOR = 3


class AuditorLostError(RuntimeError):
    """The auditor gave no valid verdict for several rounds in a row, or its training diverged."""


@dataclass
class Judge:
    """The server's side of the judging.

    Attributes:
        rule: The server's own copy. It runs here unless auditors judge.
        seed: Of all the server's draws. In deployment it is a secret.
        observe: Log the rule's verdicts, but average every admitted update.
        protocol: How updates travel, and how auditors are asked.
        rows: Gives each device's number of rows, by id, if weights follow them. It is asked in
            every round, since an operator may admit a device or change a count.
        unaudited_rounds: How many rounds in a row have had no valid verdict.
    """

    rule: Rule
    seed: int = 0
    observe: bool = False
    protocol: RoundProtocol = field(default_factory=Clear)
    rows: Callable[[], Mapping[int, int]] | None = None
    unaudited_rounds: int = field(default=0, init=False)

    @property
    def has_auditor(self) -> bool:
        """Whether the verdicts come from auditors."""
        return self.rule.needs.root or self.protocol.always_audited

    def check_count(self, count: int) -> None:
        """Raise `CannotAggregateError` unless the rule and the protocol take so many updates."""
        self.rule.check_count(count)
        self.protocol.check_count(count)

    def audit(
        self, round_: int, updates: Admitted, ask: AskAuditors, result: RoundResult
    ) -> Answer:
        """The verdict on a round's updates. It notes in `result` how devices and auditors fared."""
        if self.rows:
            result.sizes = Sizes.of_round(self.rows(), updates.devices, self.protocol.largest_share)
        try:
            self.check_count(len(updates))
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
            result.weigh_by_dues(updates.devices)
            return self._own(FedAvg(), round_, updates, result)
        return answer

    def _own(self, rule: Rule, round_: int, updates: Admitted, result: RoundResult) -> Answer:
        model, draws = result.model, generator(self.seed, "rule", round_)
        context = Context(
            updates.devices, round_, model.weights, model.layout, draws, sizes=result.sizes
        )
        verdict, step = decide(rule, updates, context)
        return Answer(verdict, [True] * len(updates), step)

    def _outsourced(
        self, round_: int, updates: Admitted, ask: AskAuditors, result: RoundResult
    ) -> Answer:
        try:
            return self.protocol.consult(self.rule, round_, updates, ask, result)
        except RefusedError as error:
            raise self._without_verdict(str(error)) from None
        finally:
            if result.verdicts:  # also if a private auditor then withholds the step
                self.unaudited_rounds, result.warnings = 0, self._other_options(result.verdicts)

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
        """A warning for each auditor whose options differ, since it takes none from the server."""
        own = options_of(self.rule)
        return [
            f"{name} runs {self.rule.name} with [{printable(theirs)}], so the server's options "
            f"[{own}] have no effect; give both the same"
            for name, header in verdicts.items()
            if (theirs := header.get("options")) != own
        ]
