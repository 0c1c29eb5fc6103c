"""Check each reply against the global model, before any rule sees it."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

from torch import Tensor

from strategies.protocol.encodings import ENCODINGS, Expected
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import (
    PROTOCOL_VERSION,
    Failure,
    Packet,
    RefusedError,
    Reply,
    prefixed,
    printable,
    under,
)
from strategies.protocol.spool import Spool
from strategies.protocol.updates import Admitted, Upload

# The server stops short of float32's largest, so that whatever it admits, an auditor whose sums
# round differently admits too.
LARGEST_SQUARE = 3e38

_HOLDS_NAN, _OVERFLOWS = "holds NaN or infinity", "its norm overflows float32"
NOT_FINITE = (_HOLDS_NAN, _OVERFLOWS)
"""The reasons for which the update of a training that diverged is refused."""


def admit_all(
    replies: Iterable[tuple[int, Reply]],
    model: GlobalModel,
    largest: float = LARGEST_SQUARE,
    spool: Spool | None = None,
    admit: Callable[[Packet, GlobalModel], Upload] | None = None,
) -> Admitted:
    """Each reply passes or is refused alone, as it arrives. A later failure takes it back."""
    uploads: dict[int, Upload] = {}
    refused, size, admit = {}, 0, admit or partial(_admit, largest=largest)
    epsilon: float | None = None
    for device, reply in replies:
        if isinstance(reply, Failure):
            refused[device] = printable(reply.reason)
            uploads.pop(device, None)
            continue
        size += reply.size
        if type(spent := reply.header.get("epsilon")) is float and 0 <= spent < math.inf:
            epsilon = max(spent, epsilon or 0)
        try:
            uploads[device] = admit(reply, model)
        except RefusedError as error:
            refused[device] = printable(error)
            continue
        if spool:
            uploads[device] = uploads[device].kept_in(spool)
    admitted = Admitted(uploads, refused, model.weights.device, spool)
    admitted.bytes_received, admitted.epsilon = size, epsilon
    return admitted


def _admit(packet: Packet, model: GlobalModel, largest: float) -> Upload:
    packet.check_version()
    holds = packet.header.get("holds", "weights")  # an ordinary Flower client sends no header
    header = {"version": PROTOCOL_VERSION, "holds": holds}
    if holds == "update":
        header["encoding"] = packet.header.get("encoding")
        update, buffers = _read_update(packet.tensors, str(header["encoding"]), model)
    elif holds == "weights":
        update, buffers = _read_weights(packet.tensors, model)
    elif holds == "share":
        raise RefusedError("it is masked, and this run is not private")
    else:
        raise RefusedError(f"holds {holds!r}, which is neither an update nor weights")
    square = float(update @ update)
    check_update(update, square, largest)
    check_buffers(buffers, model)
    return Upload(update, square, buffers, replace(packet, header=header))


def _read_update(
    tensors: Mapping[str, Tensor], name: str, model: GlobalModel
) -> tuple[Tensor, dict[str, Tensor]]:
    if name not in ENCODINGS:
        raise RefusedError(f"unknown encoding {name!r}")
    encoding = ENCODINGS[name]
    expected = encoding.expected(model.layout.size) | forms_of(prefixed("buffer", model.buffers))
    check_form(tensors, expected)
    tensors = {key: tensor.to(model.weights.device) for key, tensor in tensors.items()}
    return encoding.decode(tensors), under("buffer", tensors)


def _read_weights(
    tensors: Mapping[str, Tensor], model: GlobalModel
) -> tuple[Tensor, dict[str, Tensor]]:
    # The global weights are held in float32, whichever float type the model uses.
    tensors = {
        name: tensor.float() if tensor.is_floating_point() and name not in model.buffers else tensor
        for name, tensor in tensors.items()
    }
    check_form(tensors, forms_of(model.state_dict()))
    device = model.weights.device
    update = model.layout.flatten(tensors).to(device).sub_(model.weights)
    return update, {name: tensors[name].to(device) for name in model.buffers}


def forms_of(tensors: Mapping[str, Tensor]) -> Expected:
    """Each tensor's shape and type, by name."""
    return {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}


def check_form(tensors: Mapping[str, Tensor], expected: Expected) -> None:
    """Raise `RefusedError` unless the names, shapes and types are just those expected."""
    if missing := expected.keys() - tensors.keys():
        raise RefusedError(f"lacks the tensor {min(missing)!r}")
    if extra := tensors.keys() - expected.keys():
        raise RefusedError(f"has a tensor that the model lacks: {min(extra)!r}")
    for name, (shape, dtype) in expected.items():
        if tensors[name].shape != shape:
            raise RefusedError(f"{name!r} has shape {tuple(tensors[name].shape)}, expected {shape}")
        if tensors[name].dtype != dtype:
            raise RefusedError(f"{name!r} has type {tensors[name].dtype}, expected {dtype}")


def check_update(update: Tensor, square: float, largest: float = LARGEST_SQUARE) -> None:
    """Raise `RefusedError` if the update is zero, or its squared norm is not below `largest`."""
    if not square < largest:
        raise RefusedError(_OVERFLOWS if update.isfinite().all() else _HOLDS_NAN)
    if square == 0 and not update.any():
        raise RefusedError("the update is zero")


def check_buffers(buffers: Mapping[str, Tensor], model: GlobalModel) -> None:
    """Raise `RefusedError` for a buffer that is not finite, or a negative variance."""
    for name, buffer in buffers.items():
        # An attention mask holds -inf by design, and in the global model too.
        if not (buffer.isfinite() | (buffer == model.buffers[name])).all():
            raise RefusedError(f"{name!r} holds NaN or infinity")
        if name.endswith("running_var") and (buffer < 0).any():
            raise RefusedError(f"{name!r} holds a negative variance")
