"""The auditor's half of a round (Algorithm 1, lines 11 to 15)."""

from collections.abc import Callable
from typing import Protocol

import torch

from strategies.audit.messages import Answer, AuditRequest
from strategies.protocol.admission import admit_all
from strategies.protocol.buffers import Buffers, plausible_buffers
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Packet, RefusedError
from strategies.protocol.spool import Spool
from strategies.rules import Context, RootData, Rule
from strategies.rules.base import decide
from strategies.rules.composition import options_of
from strategies.seeding import generator


class Root(RootData, Protocol):
    def buffers(self) -> Buffers:
        """The model's buffers after the training that `update` does."""


def open_request(packet: Packet, rule: Rule) -> AuditRequest:
    request, own = AuditRequest.unpack(packet), rule.name
    if request.rule != own:
        raise RefusedError(f"the server expects the rule {request.rule}; the auditor runs {own}")
    return request


def answer_audit(
    packet: Packet,
    rule: Rule,
    root_for: Callable[[GlobalModel, int], Root],
    seed: int = 0,
    device: torch.device | str = "cpu",
    spool: Spool | None = None,
) -> Packet:
    """Decode the bytes that the server admitted, and judge them with the auditor's own rule."""
    if "private" in packet.header:
        raise RefusedError("the server is private, and this auditor is not")
    request = open_request(packet, rule)
    model = request.model.to(device)
    updates = admit_all(request.uploads.items(), model, torch.inf, spool)
    if updates.refused:
        raise RefusedError(f"the request holds updates that fail admission: {updates.refused}")

    root = root_for(model, request.round)
    draws = generator(seed, "rule", request.round)
    context = Context(updates.devices, request.round, model.weights, model.layout, draws, root)
    verdict, step = decide(rule, updates, context)

    own_buffers = root.buffers() if model.buffers else {}
    passes = plausible_buffers(model.buffers, own_buffers, updates.buffers, verdict.scores > 0)
    answer = Answer(verdict, passes, step, None if verdict.scores.any() else own_buffers)
    return request.pack_answer(answer, options_of(rule))
