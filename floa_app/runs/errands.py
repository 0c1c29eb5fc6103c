"""What the server asks of the auditors before the first round, and after the last."""

from dataclasses import replace

import torch

from floa_app.parties.experiment import CLEANSE, ERRAND, START
from floa_app.runs.rounds import Engine
from floa_app.support.errors import RunError
from strategies.audit.protocol import valid_replies
from strategies.protocol.admission import check_form, forms_of
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Failure, Packet, RefusedError
from strategies.results import RoundResult


def started_on_root(engine: Engine, model: GlobalModel) -> GlobalModel:
    """The first model as the auditors have trained it: of several, each weight's median."""
    request = model.pack().with_header({ERRAND: START, "round": 1})
    try:
        found = valid_replies(
            engine.transport.audit, request, lambda own: _read(own, model), RoundResult(model)
        )
    except RefusedError as error:
        raise RunError(f"the auditor gave no first model (root-start): {error}") from None
    weights = torch.stack([own.weights for own in found.values()])
    return replace(model, weights=weights.median(dim=0).values)


def cleansed_by_auditor(engine: Engine, model: GlobalModel, round_: int) -> GlobalModel:
    """The model that the first auditor distils from this one. The others send none."""
    request = model.pack().with_header({ERRAND: CLEANSE, "round": round_})
    replies = engine.transport.audit(request).values()
    try:
        for reply in (own for own in replies if isinstance(own, Packet) and own.tensors):
            return _read(reply, model)
        causes = (own.reason for own in replies if isinstance(own, Failure))
        raise RefusedError(next(causes, "the federation has no auditor"))
    except RefusedError as error:
        raise RunError(
            f"the auditor did not cleanse the model, so none was saved: {error}"
        ) from None


def _read(reply: Packet, like: GlobalModel) -> GlobalModel:
    check_form(reply.tensors, forms_of(like.pack().tensors))
    if not all(own.isfinite().all() for own in reply.tensors.values()):
        raise RefusedError("its model is not finite")
    return GlobalModel.unpack(Packet(like.pack().header, reply.tensors)).to(like.weights.device)
