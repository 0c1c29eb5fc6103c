"""How updates travel and are judged: what every protocol does, and the one that hides nothing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from strategies.audit.auditor import Auditor
from strategies.audit.messages import Answer, AuditRequest, read_sizes
from strategies.audit.panel import merge, pull
from strategies.audit.root import RootTraining
from strategies.protocol.admission import admit_all
from strategies.protocol.buffers import Buffers, plausible_buffers
from strategies.protocol.encodings import encode_upload
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Failure, Packet, RefusedError, Reply, printable
from strategies.protocol.spool import Spool
from strategies.protocol.updates import Admitted
from strategies.results import RoundResult
from strategies.rules import Rule
from strategies.rules.base import decide
from strategies.rules.composition import options_of
from strategies.rules.sizes import HALF

Replies = Iterable[tuple[int, Reply]]
AskAuditors = Callable[[Packet], Mapping[str, Reply]]
Encode = Callable[[Tensor, Buffers, int], Reply]
"""A device's reply, from its update, its buffers and its id."""
Read = TypeVar("Read")


class RoundProtocol(ABC):
    """Each party's part in a round, as far as it differs between clear and private ones."""

    always_audited = False
    """Whether even a rule without root data needs the auditor."""

    allows_repeats = True
    """Whether a real device may send the same update again when a round is repeated."""

    fewest = 1
    """How many updates a round needs."""

    reply_models = 1
    """How many times as large as the model an auditor's reply may be."""

    @property
    def largest_share(self) -> float:
        """The most weight for one of three or more trusted updates, where weights follow size."""
        return HALF

    def check_rule(self, rule: Rule) -> None:  # noqa: B027
        """Raise `ValueError` if the rule cannot judge such updates."""

    def count_evaluation(self) -> None:  # noqa: B027
        """Raise `RefusedError` if this auditor may measure no further model on its data."""

    def check_count(self, count: int) -> None:  # noqa: B027
        """Raise `CannotAggregateError` if a round cannot have so many updates."""

    def check_key(self, is_auditor: bool) -> None:  # noqa: B027
        """Raise if this node cannot read the key that its role needs."""

    def may_show_training(self, root: RootTraining) -> bool:
        """Whether the server may see a model that `root` trains from now on."""
        return True

    @abstractmethod
    def encoder(self, round_: int, model: GlobalModel) -> Encode:
        """The one way by which an update leaves a device in this round."""

    @abstractmethod
    def revealed(self, round_: int, model: GlobalModel, replies: Replies) -> Replies:
        """The replies in the clear, for simulated attackers, who hold every party's keys."""

    @abstractmethod
    def admit(self, replies: Replies, model: GlobalModel, spool: Spool | None) -> Admitted:
        """Check each reply on its own, at the server."""

    @abstractmethod
    def consult(
        self, rule: Rule, round_: int, updates: Admitted, ask: AskAuditors, result: RoundResult
    ) -> Answer:
        """The server's half of the audit. It notes in `result` how each auditor fared.

        Raises:
            RefusedError: Unless most auditors give a valid verdict.
        """

    @abstractmethod
    def answer(self, auditor: Auditor, packet: Packet) -> Packet:
        """The auditor's half: its reply to one request of `consult`."""


@dataclass(frozen=True)
class Clear(RoundProtocol):
    """The server sees each update, and sends the auditors the very bytes that it admitted.

    Attributes:
        encoding: How a device sends its update: `float32`, `bfloat16` or `int8`.
    """

    encoding: str = "float32"

    def encoder(self, round_: int, model: GlobalModel) -> Encode:
        return lambda update, buffers, device: encode_upload(update, buffers, self.encoding)

    def revealed(self, round_: int, model: GlobalModel, replies: Replies) -> Replies:
        return replies

    def admit(self, replies: Replies, model: GlobalModel, spool: Spool | None) -> Admitted:
        return admit_all(replies, model, spool=spool)

    def consult(
        self, rule: Rule, round_: int, updates: Admitted, ask: AskAuditors, result: RoundResult
    ) -> Answer:
        request = AuditRequest(round_, rule.name, result.model, updates.packets, rows=result.rows)
        read = partial(request.read_answer, with_step=rule.needs.returns_step)
        answers = valid_replies(ask, request.pack(), read, result)
        result.verdicts = {name: answer.header for name, answer in answers.items()}
        if len(failures := result.auditor_failures) > 1:
            given = (pull(answer.verdict).tolist() for answer in answers.values())
            pulls = [[None] * len(updates) if failed else next(given) for failed in failures]
            result.pulls = dict(zip(updates.devices, zip(*pulls, strict=True), strict=True))
        return merge(list(answers.values()), by_size=result.sizes is not None)

    def answer(self, auditor: Auditor, packet: Packet) -> Packet:
        """Algorithm 1, lines 11 to 15."""
        if "private" in packet.header:
            raise RefusedError("the server is private, and this auditor is not")
        rule, (request, root, context) = auditor.rule, auditor.open(packet, {})
        model = request.model.to(auditor.device)
        updates = admit_all(request.uploads.items(), model, torch.inf, auditor.spool)
        if updates.refused:
            raise RefusedError(f"the request holds updates that fail admission: {updates.refused}")
        sizes = read_sizes(request.rows, updates.devices)
        verdict, step = decide(
            rule, updates, replace(context, devices=updates.devices, sizes=sizes)
        )
        if step is not None and not rule.needs.returns_step:
            raise RefusedError(f"{rule.name} returns a step, so it must implement aggregate")
        own = root.buffers() if model.buffers else {}
        passes = plausible_buffers(model.buffers, own, updates.buffers, verdict.scores > 0)
        auditor.remember(request.round)
        answer = Answer(verdict, passes, step, None if verdict.scores.any() else own)
        return request.pack_answer(answer, options_of(rule))


def valid_replies(
    ask: AskAuditors, packet: Packet, read: Callable[[Packet], Read], result: RoundResult
) -> dict[str, Read]:
    """What `read` makes of each auditor's reply, by name. Traffic and failures go into `result`.

    Raises:
        RefusedError: With the causes, unless `read` takes more than half of the replies.
    """
    found, failures = {}, {}
    for name, reply in ask(packet).items():
        result.bytes_to_auditor += packet.size
        try:
            if isinstance(reply, Failure):
                raise RefusedError(reply.reason or "no reason given")
            result.bytes_from_auditor += reply.size
            found[name], failures[name] = read(reply), ""
        except RefusedError as error:
            failures[name] = printable(error)
    result.auditor_failures = list(failures.values())
    if 2 * len(found) <= len(failures):
        raise RefusedError("; ".join(dict.fromkeys(filter(None, failures.values()))))
    return found
