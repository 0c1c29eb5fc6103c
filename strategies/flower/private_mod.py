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
from strategies.private.exposure import EXPOSED, ExposedError, Guard
from strategies.private.keys import ROSTER, SIGNING_KEY, KeyFolder, make_device_key, read_public_key
from strategies.private.sealing import Occasion
from strategies.private.shares import Masker
from strategies.protocol.admission import admit_all
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import RefusedError
from strategies.rules.base import require
from strategies.rules.updates import MOST_DIRECTIONS

DIRECTIONS = "floa-directions"
"""The key under which the server's config says how many the auditor asks for."""

_FAILED = "this private device failed; its own log has the cause"
_UNUSABLE = "this private device trained weights that it cannot mask; its own log has the cause"
_NO_ROUND = "this device is private, and the request names no round"
_HAS_ARRAYS = "this device is private, and sends arrays only from training"


def private_mod(
    auditor_key: str | Path,
    *,
    metrics: Collection[str] = (),
    fewest_contributors: int = FEWEST,
    buffers: Collection[str] = (),
    differentially_private: bool = False,
) -> Mod:
    """Mask the weights that a `ClientApp` trains. Put it first in the app's `mods`.

    Whatever the server asks, a reply then holds only the masked update and the listed metrics, or
    a fixed reason for a failure. The details of a failure go to the node's own log.

    The device stops once the auditor has learnt too many numbers for the model's size, or for the
    `num-examples` in the app's metrics. That count need not leave the device.

    Args:
        auditor_key: The file that `make_auditor_key` gave the auditor. Beside it lies the key
            from `make_device_key`. Without one, each node makes its own in `devices/` there.
        metrics: The names of the metrics that may leave in the clear, as one number each.
        fewest_contributors: The auditor leaves this device out of a step that fewer carry.
        buffers: As given to the strategy.
        differentially_private: Whether the app's training adds noise, as Opacus does. The device
            then never stops.

    Example:
        ```python
        client = ClientApp(mods=[private_mod("keys/auditor.pub", metrics=["num-examples"])])
        ```
    """
    require_fewest(fewest_contributors)
    require(not isinstance(metrics, str), f"metrics takes a list of names: [{metrics!r}]")
    limits = fewest_contributors, buffers, not differentially_private
    device = _PrivateDevice(Path(auditor_key), frozenset(metrics), *limits)

    def mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        return discreetly(partial(device.answer, message, context, call_next), message, _FAILED)

    return mod


@dataclass(frozen=True)
class _PrivateDevice:
    auditor_key: Path
    metrics: frozenset[str]
    fewest: int
    buffers: Collection[str]
    is_guarded: bool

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
        auditor = read_public_key(self.auditor_key)
        keys = KeyFolder(self._folder(about.dst_node_id), str(about.run_id))
        masker = Masker(auditor, keys.signing_key(about.dst_node_id), self.fewest)
        model = GlobalModel.of(wire.from_content(request.content).tensors, self.buffers)
        directions = _directions_in(request)  # before the app can change the request
        content = _content_of(app(request, context))
        trained = admit_all([(0, wire.read_reply(content))], model)
        if trained.refused:
            log(ERROR, "The trained weights are refused: %s", trained.refused[0])
            return failure(request, _UNUSABLE)
        try:
            if self.is_guarded:
                guard = Guard(directions, 1, _columns_of(model), model.layout.size)
                guard.of_device(_rows_in(content), keys).pay()
        except ExposedError as objection:
            log(ERROR, "This device takes no part: %s", objection)
            return failure(request, EXPOSED)
        occasion = Occasion(keys.run, int(about.group_id), model)
        share = wire.to_content(masker.mask(trained.row(0), occasion, about.dst_node_id))
        return Message(RecordDict({**self._listed(content), **share}), reply_to=request)

    def _folder(self, node: int) -> Path:
        """Where its key is. Simulated nodes share the auditor's folder, and so are approved."""
        if not ((folder := self.auditor_key.parent) / SIGNING_KEY).exists():
            folder = folder / ROSTER / f"node-{node}"
            if not (folder / SIGNING_KEY).exists():
                log(INFO, "Made a key for the auditor to approve: %s", make_device_key(folder))
        return folder

    def _listed(self, content: RecordDict) -> RecordDict:
        """The metrics that may leave, in one record with a fixed name."""
        found = {k: v for record in content.metric_records.values() for k, v in record.items()}
        listed = MetricRecord(
            {k: v for k, v in found.items() if k in self.metrics and not isinstance(v, list)}
        )
        if kept := sorted(found.keys() - listed.keys()):
            log(INFO, "These metrics stay here; private_mod sends listed numbers only: %s", kept)
        return RecordDict({"metrics": listed} if listed else {})


def _directions_in(request: Message) -> int:
    told = [own.get(DIRECTIONS) for own in request.content.config_records.values()]
    return max((own for own in told if type(own) is int and own >= 0), default=MOST_DIRECTIONS)


def _rows_in(content: RecordDict) -> int | None:
    stated = (own.get("num-examples") for own in content.metric_records.values())
    return next((int(own) for own in stated if isinstance(own, int | float)), None)


def _columns_of(model: GlobalModel) -> int:
    """The first layer's inputs if that is dense, and otherwise many."""
    first = model.layout.shapes[0]
    return first[1] if len(first) == 2 else model.layout.size


def _content_of(reply: Message) -> RecordDict:
    if reply.has_error():
        raise RefusedError(f"the app replied with an error: {reply.error.reason}")
    return reply.content


def _refuse(request: Message, reason: str) -> Message:
    log(ERROR, "Cannot answer %s: %s", request.metadata.message_type, reason)
    return failure(request, reason)
