"""The server's half of a round (Algorithm 1, lines 13 to 17), on any transport."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

import torch
from torch import Tensor

from strategies.audit.messages import Answer, AuditRequest
from strategies.audit.panel import merge, pull
from strategies.protocol.admission import Admitted, admit_all
from strategies.protocol.buffers import combine_buffers
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Packet, RefusedError, Reply, prefixed, printable, under
from strategies.results import DeviceRecord, RoundResult
from strategies.rules import CannotAggregateError, Context, Rule, Verdict
from strategies.seeding import generator
from strategies.server_steps import DriftCorrection

AskAuditor = Callable[[Packet], Reply | list[Reply]]

ROUNDS_WITHOUT_AUDITOR = 3


class AuditorLostError(RuntimeError):
    """The auditor gave no valid verdict for several rounds in a row."""


class _SkipRoundError(Exception):
    pass


@dataclass
class Aggregator:
    rule: Rule
    server_learning_rate: float = 1.0
    seed: int = 0
    drift: DriftCorrection | None = None
    quorum: int = 1
    observe: bool = False
    """Log the rule's verdicts, but average every admitted update."""
    _unaudited_rounds: int = field(default=0, init=False)

    def state_dict(self) -> dict[str, Tensor]:
        total = self.drift.total if self.drift else None
        return prefixed("rule", self.rule.state_dict()) | (
            {} if total is None else {"drift": total}
        )

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.rule.load_state_dict(under("rule", state))
        if self.drift is not None:
            self.drift.total = state.get("drift")

    def aggregate(
        self, round_: int, model: GlobalModel, replies: Mapping[int, Reply], ask: AskAuditor
    ) -> RoundResult:
        """Admit, judge and sum. Whatever goes wrong, nothing is ever averaged unjudged."""
        admitted, refused = admit_all(replies, model)
        records = {device: DeviceRecord(device, reason=why) for device, why in refused.items()}
        result = RoundResult(model, admitted=len(admitted), observed=self.observe)
        result.device_bytes = sum(r.size for r in replies.values() if isinstance(r, Packet))
        try:
            if len(admitted) < self.quorum:
                short = f"{len(admitted)} updates were admitted, below the quorum of {self.quorum}"
                raise _SkipRoundError(short if admitted else "no update was admitted")
            answer, judged = (self._observe if self.observe else self._enforce)(
                round_, admitted, ask, result
            )
            records |= {record.device: record for record in judged}
            result.model = self._apply(model, admitted, answer)
            moved = result.model.weights - model.weights
            result.divergence = _divergence(admitted, answer.verdict, moved)
        except (_SkipRoundError, CannotAggregateError) as error:
            result.skipped = printable(error)
        result.records = [
            records.get(device, DeviceRecord(device, reason=result.skipped))
            for device in sorted(replies)
        ]
        return result

    def _enforce(
        self, round_: int, admitted: Mapping[int, Admitted], ask: AskAuditor, result: RoundResult
    ) -> tuple[Answer, list[DeviceRecord]]:
        answer = self._judge(round_, admitted, ask, result)
        return answer, _records(list(admitted), answer)

    def _observe(
        self, round_: int, admitted: Mapping[int, Admitted], ask: AskAuditor, result: RoundResult
    ) -> tuple[Answer, list[DeviceRecord]]:
        try:
            records = self._enforce(round_, admitted, ask, result)[1]
        except (_SkipRoundError, CannotAggregateError, AuditorLostError) as error:
            records = [DeviceRecord(device, reason=printable(error)) for device in admitted]
        mean = Verdict.of(torch.ones(len(admitted)))
        step = mean.combine(torch.stack([upload.update for upload in admitted.values()]))
        return Answer(mean, [True] * len(admitted), step), [
            replace(r, weight=1 / len(admitted)) for r in records
        ]

    def _judge(
        self, round_: int, admitted: Mapping[int, Admitted], ask: AskAuditor, result: RoundResult
    ) -> Answer:
        self.rule.check_count(len(admitted))
        if self.rule.needs_root:
            return self._outsource(round_, admitted, ask, result)
        model, draws = result.model, generator(self.seed, "rule", round_)
        context = Context(list(admitted), round_, model.weights, model.layout, draws)
        outcome = self.rule(torch.stack([upload.update for upload in admitted.values()]), context)
        outcome.verdict.check(len(admitted))
        return Answer(outcome.verdict, [True] * len(admitted), outcome.step)

    def _outsource(
        self, round_: int, admitted: Mapping[int, Admitted], ask: AskAuditor, result: RoundResult
    ) -> Answer:
        uploads = {device: upload.packet for device, upload in admitted.items()}
        request = AuditRequest(round_, self.rule.name, result.model, uploads)
        packet = request.pack()
        replies = asked if isinstance(asked := ask(packet), list) else [asked]
        result.bytes_to_auditor = packet.size * len(replies)
        result.bytes_from_auditor = sum(
            reply.size for reply in replies if isinstance(reply, Packet)
        )
        answers: dict[int, Answer] = {}
        result.auditor_failures = failures = [""] * len(replies)
        for auditor, reply in enumerate(replies):
            try:
                answers[auditor] = request.read_answer(reply, self.rule.returns_step)
            except RefusedError as error:
                failures[auditor] = printable(error)
        if 2 * len(answers) <= len(replies):
            self._go_without_verdict("; ".join(dict.fromkeys(filter(None, failures))))
        self._unaudited_rounds = 0
        if len(replies) > 1:
            pulls = [
                pull(answers[a].verdict).tolist() if a in answers else [None] * len(admitted)
                for a in range(len(replies))
            ]
            result.pulls = dict(zip(admitted, zip(*pulls, strict=True), strict=True))
        return merge(list(answers.values()))

    def _go_without_verdict(self, cause: str) -> NoReturn:
        self._unaudited_rounds += 1
        if self._unaudited_rounds >= ROUNDS_WITHOUT_AUDITOR:
            raise AuditorLostError(
                f"the auditor gave no valid verdict for {ROUNDS_WITHOUT_AUDITOR} rounds "
                f"in a row, last because: {cause}"
            )
        raise _SkipRoundError(f"no valid verdict from the auditor: {cause}")

    def _apply(
        self, model: GlobalModel, admitted: Mapping[int, Admitted], answer: Answer
    ) -> GlobalModel:
        verdict, step = answer.verdict, answer.step
        if step is None:
            step = verdict.combine([upload.update for upload in admitted.values()])
        if step.shape != model.weights.shape:
            raise _SkipRoundError(f"the rule's step has the wrong shape, {tuple(step.shape)}")
        if not verdict.scores.any() and not (self.rule.returns_step and step.any()):
            raise _SkipRoundError("no update was trusted")
        step = step.detach().to(model.weights)
        if self.drift is not None:
            step = self.drift.correct(step, int(verdict.scores.count_nonzero()))
        weights = torch.add(model.weights, step, alpha=self.server_learning_rate)  # Equation 7
        if not _finite(weights):
            raise _SkipRoundError("the step would make the model infinite")
        shares = verdict.weights.cpu() * torch.tensor(answer.buffers_pass)
        offered = [upload.buffers for upload in admitted.values()]
        buffers = answer.buffers or combine_buffers(model.buffers, offered, shares)
        return GlobalModel(model.layout, weights, buffers).to(weights.device)


def _finite(values: Tensor) -> bool:
    return bool(torch.stack(values.aminmax()).isfinite().all())


def _divergence(admitted: Mapping[int, Admitted], verdict: Verdict, moved: Tensor) -> float:
    """FL-OA's Equation 16: the rescaled updates' mean squared distance from the model's move."""
    along = torch.stack([upload.update @ moved for upload in admitted.values()]).cpu().double()
    squares, scales = along.new_tensor([u.square for u in admitted.values()]), verdict.scales.cpu()
    return max(
        0.0, float((scales.square() * squares - 2 * scales * along).mean()) + float(moved @ moved)
    )


def _records(devices: Sequence[int], answer: Answer) -> list[DeviceRecord]:
    verdict = answer.verdict
    reasons = [
        reason or ("" if passes else "its buffers are far from the auditor's, and were left out")
        for reason, passes in zip(verdict.reasons, answer.buffers_pass, strict=True)
    ]
    columns = verdict.weights.tolist(), verdict.scores.tolist(), verdict.scales.tolist(), reasons
    return [DeviceRecord(*row) for row in zip(devices, *columns, strict=True)]
