"""The Flower mod with which a device's owner makes its updates private."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from logging import ERROR, INFO
from pathlib import Path

from flwr.app import Context, Message, MessageType, MetricRecord, RecordDict
from flwr.clientapp.typing import ClientAppCallable, Mod
from flwr.common import log

from strategies.flower import wire
from strategies.flower.discretion import discreetly, take_clearance
from strategies.flower_internals.failures import failure
from strategies.private.contributors import FEWEST, require_fewest
from strategies.private.keys import read_public_key
from strategies.private.sealing import Occasion
from strategies.private.shares import SMALLEST_MODEL, Masker
from strategies.protocol.admission import admit_all
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import RefusedError
from strategies.rules.base import require

_FAILED = "this private device failed; its own log has the cause"
_UNUSABLE = "this private device trained weights that it cannot mask; its own log has the cause"
_NO_ROUND = "this device is private, and the request names no round"
_TOO_SMALL = f"this device is private, and needs a model of {SMALLEST_MODEL:,} trained values"
_HAS_ARRAYS = "this device is private, and sends arrays only from training"


def private_mod(
    auditor_key: str | Path,
    *,
    metrics: Collection[str] = (),
    fewest_contributors: int = FEWEST,
    buffers: Collection[str] = (),
) -> Mod:
    """Mask the weights that a `ClientApp` trains. Put it first in the app's `mods`.

    Whatever the server asks, a reply then holds only the masked update and the listed metrics, or
    a fixed reason for a failure. The details of a failure go to the node's own log.

    Args:
        auditor_key: The file that `make_auditor_key` gave the auditor.
        metrics: The names of the metrics that may leave in the clear, as one number each.
        fewest_contributors: The auditor leaves this device out of a step that fewer carry.
        buffers: As given to the strategy.

    Example:
        ```python
        client = ClientApp(mods=[private_mod("keys/auditor.pub", metrics=["num-examples"])])
        ```
    """
    require_fewest(fewest_contributors)
    require(not isinstance(metrics, str), f"metrics takes a list of names: [{metrics!r}]")
    device = _PrivateDevice(Path(auditor_key), frozenset(metrics), fewest_contributors, buffers)

    def mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        return discreetly(partial(device.answer, message, context, call_next), message, _FAILED)

    return mod


@dataclass(frozen=True)
class _PrivateDevice:
    auditor_key: Path
    metrics: frozenset[str]
    fewest: int
    buffers: Collection[str]

    def answer(self, request: Message, context: Context, app: ClientAppCallable) -> Message:
        if request.metadata.message_type.partition(".")[0] == MessageType.TRAIN:
            return self._train(request, context, app)
        take_clearance(context)  # one that an earlier message left
        reply = app(request, context)
        if take_clearance(context):
            return reply
        content = _content_of(reply)
        if any(content.array_records.values()):
            return _refuse(request, _HAS_ARRAYS)
        return Message(self._listed(content), reply_to=request)

    def _train(self, request: Message, context: Context, app: ClientAppCallable) -> Message:
        about = request.metadata
        if not about.group_id.isdecimal():
            return _refuse(request, _NO_ROUND)
        masker = Masker(read_public_key(self.auditor_key), self.fewest)
        model = GlobalModel.of(wire.from_content(request.content).tensors, self.buffers)
        if model.layout.size < SMALLEST_MODEL:
            return _refuse(request, _TOO_SMALL)
        content = _content_of(app(request, context))
        trained = admit_all([(0, wire.read_reply(content))], model)
        if trained.refused:
            log(ERROR, "The trained weights are refused: %s", trained.refused[0])
            return failure(request, _UNUSABLE)
        occasion = Occasion(str(about.run_id), int(about.group_id), model)
        share = wire.to_content(masker.mask(trained.row(0), occasion, about.dst_node_id))
        return Message(RecordDict({**self._listed(content), **share}), reply_to=request)

    def _listed(self, content: RecordDict) -> RecordDict:
        """The metrics that may leave, in one record with a fixed name."""
        found = {k: v for record in content.metric_records.values() for k, v in record.items()}
        listed = MetricRecord(
            {k: v for k, v in found.items() if k in self.metrics and not isinstance(v, list)}
        )
        if kept := sorted(found.keys() - listed.keys()):
            log(INFO, "These metrics stay here; private_mod sends listed numbers only: %s", kept)
        return RecordDict({"metrics": listed} if listed else {})


def _content_of(reply: Message) -> RecordDict:
    if reply.has_error():
        raise RefusedError(f"the app replied with an error: {reply.error.reason}")
    return reply.content


def _refuse(request: Message, reason: str) -> Message:
    log(ERROR, "Cannot answer %s: %s", request.metadata.message_type, reason)
    return failure(request, reason)
