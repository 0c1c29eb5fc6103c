"""The server's request to the auditor, and the verdict that comes back.

Readers ignore header keys that they do not know, which is where a deployment adds its signatures.
"""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from strategies.findings import Finding
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import (
    PROTOCOL_VERSION,
    Packet,
    RefusedError,
    Reply,
    bundle,
    prefixed,
    printable,
    unbundle,
    under,
)
from strategies.rules import Verdict
from strategies.rules.sizes import HALF, MOST_ROWS, Sizes


@dataclass(frozen=True)
class Answer:
    """A verdict, with what the auditor found about the buffers.

    Attributes:
        verdict: On each update.
        buffers_pass: For each update, whether its device's buffers may count.
    """

    verdict: Verdict
    buffers_pass: Sequence[bool]
    step: Tensor | None = None
    """Only from baselines whose step is no weighted mean of the updates."""
    buffers: Mapping[str, Tensor] | None = None
    """The auditor's own, with a step that no device has a part in."""
    header: Mapping[str, Any] = field(default_factory=dict)
    """Of the reply that the server read it from, for the audit trail."""


@dataclass(frozen=True)
class AuditRequest:
    """What the server asks an auditor to judge.

    Attributes:
        round: Its number.
        rule: The name of the rule that the server expects.
        model: The global model that the updates start from.
        uploads: By device, the bytes that the server admitted.
        nonce: The verdict must repeat it, so that no old one passes.
        rows: Each device's number of rows, in the order of their ids, if weights follow them. The
            verdict must repeat these too, so that its signature covers them.
    """

    round: int
    rule: str
    model: GlobalModel
    uploads: Mapping[int, Reply]
    nonce: str = field(default_factory=lambda: secrets.token_hex(16))
    rows: Sequence[int] | None = None

    def pack(self) -> Packet:
        """The request as one packet, which shares its tensors."""
        model, uploads = self.model.pack(), bundle(self.uploads)
        header = {
            "version": PROTOCOL_VERSION,
            "round": self.round,
            "committed": self.round - 1,
            "rule": self.rule,
            "nonce": self.nonce,
            **self._sizing(),
        }
        return Packet(
            {**header, **model.header, **uploads.header},
            {**model.tensors, **uploads.tensors},
            uploads.received,
        )

    @classmethod
    def unpack(cls, packet: Packet) -> "AuditRequest":
        """The inverse of `pack`."""
        packet.check_version()
        header = packet.header
        model = GlobalModel.unpack(packet)
        asked = header["round"], header["rule"], model, unbundle(packet)
        return cls(*asked, header["nonce"], header.get("rows"))

    def pack_answer(self, answer: Answer, options: str) -> Packet:
        """The reply to this request. `options` are those that the auditor's rule ran with."""
        header = {
            "version": PROTOCOL_VERSION,
            **self._identity(),
            "options": options,
            "scores": answer.verdict.scores.tolist(),
            "scales": answer.verdict.scales.tolist(),
            "reasons": list(answer.verdict.reasons),
            "buffers-pass": list(answer.buffers_pass),
        }
        if answer.verdict.findings:
            header["findings"] = [list(finding) for finding in answer.verdict.findings]
        if answer.step is None:
            return Packet(header)
        return Packet(header, {"step": answer.step, **prefixed("buffer", answer.buffers or {})})

    def read_answer(self, reply: Packet, with_step: bool = False) -> Answer:
        """Raise `RefusedError` unless the reply is a well-formed verdict on this very request."""
        reply.check_version()
        header = reply.header
        for key, value in self._identity().items():
            if header.get(key) != value:
                raise RefusedError(f"the verdict answers another request: wrong {key}")
        answer = read_verdict(header, len(self.uploads))
        if not with_step:
            return answer
        step, buffers = reply.tensors.get("step"), under("buffer", reply.tensors)
        if step is None or step.shape != self.model.weights.shape:
            raise RefusedError("the verdict lacks a step of the model's shape")
        if buffers and {n: b.shape for n, b in buffers.items()} != {
            n: b.shape for n, b in self.model.buffers.items()
        }:
            raise RefusedError("the verdict's buffers are not the model's")
        return replace(answer, step=step.float(), buffers=buffers)

    def _identity(self) -> dict[str, object]:
        devices = sorted(self.uploads)
        return {"round": self.round, "nonce": self.nonce, "devices": devices, **self._sizing()}

    def _sizing(self) -> dict[str, object]:
        return {} if self.rows is None else {"rows": list(self.rows)}


def read_sizes(rows: object, devices: Sequence[int], most: float = HALF) -> Sizes | None:
    """The sizes that a header's `rows` state, if any. Raises `RefusedError` if malformed."""
    if rows is None:
        return None
    if not (
        isinstance(rows, list)
        and len(rows) == len(devices)
        and all(type(own) is int and 1 <= own <= MOST_ROWS for own in rows)
    ):
        raise RefusedError(f"rows must give each device a whole number from 1 to {MOST_ROWS:,}")
    return Sizes(dict(zip(devices, rows, strict=True)), most)


def read_verdict(header: Mapping[str, Any], count: int) -> Answer:
    """The verdict on `count` updates in a header. Raises `RefusedError` if it is malformed."""
    try:
        verdict = Verdict(
            torch.tensor(header["scores"], dtype=torch.float64),
            torch.tensor(header["scales"], dtype=torch.float64),
            [printable(reason) for reason in header["reasons"]],
            [Finding(kind, printable(why)) for kind, why in header.get("findings", ())],
        )
        verdict.check(count)
        passes = zip(range(count), header["buffers-pass"], strict=True)
        return Answer(verdict, [value is True for _, value in passes], header=header)
    except (KeyError, TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise RefusedError(f"the verdict is malformed: {error}") from error
