"""Packets as Flower messages, and back. What arrives is untrusted, and is never unpickled."""

import io
import json
import math
import secrets
import warnings
from tokenize import TokenError

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from torch import Tensor

from strategies.protocol.packets import Failure, Packet, RefusedError, Reply, printable

HEADER = "floa"
ARRAYS = "arrays"
LONGEST_HEADER = 1 << 22
_DEEPEST_HEADER = 16


def request(
    content: RecordDict, node: int, kind: str, round_: int | None = None, ttl: float | None = None
) -> Message:
    """A message whose id only its receiver learns.

    The id is a hash of the message, and a reply has to name it. With a nonce in the message, no
    other node can work it out. The nonce is a metric, because Flower's mods insist on a single
    array record and a single config record.
    """
    nonce = MetricRecord({"nonce": [secrets.randbits(32) for _ in range(4)]})
    group = None if round_ is None else str(round_)
    return Message(
        RecordDict({**content, "floa-nonce": nonce}), node, kind, ttl=ttl, group_id=group
    )


def to_content(packet: Packet) -> RecordDict:
    """A packet as a message's content: its header as JSON, and its tensors as arrays."""
    arrays = {name: _to_array(t, packet.received.get(name)) for name, t in packet.tensors.items()}
    header = ConfigRecord({"json": json.dumps(packet.header)})
    return RecordDict({HEADER: header, ARRAYS: ArrayRecord(arrays)})


def _to_array(tensor: Tensor, received: bytes | None) -> Array:
    values = tensor.detach().cpu().contiguous().numpy()
    return Array(str(values.dtype), values.shape, "numpy.ndarray", received or _npy(values))


def _npy(values: np.ndarray) -> bytes:
    """The bytes that `np.save` writes, in one copy where it makes two or more."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(values))
    return b"".join([header.getvalue(), values.reshape(-1).view(np.uint8).data])


def from_content(content: RecordDict) -> Packet:
    """The inverse of `to_content`. Raises `RefusedError` for content that is malformed."""
    records = list(content.array_records.values())
    if len(records) > 1:
        raise RefusedError(f"has {len(records)} array records, expected one")
    arrays = records[0] if records else {}
    return Packet(
        _read_header(content),
        {name: read_array(name, array) for name, array in arrays.items()},
        {name: array.data for name, array in arrays.items()},
    )


def _read_header(content: RecordDict) -> dict[str, object]:
    if HEADER not in content.config_records:
        return {}
    text = content.config_records[HEADER].get("json")
    if not isinstance(text, str) or len(text) > LONGEST_HEADER:
        raise RefusedError(f"its header is not text of at most {LONGEST_HEADER} characters")
    try:
        header = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RefusedError("its header is not JSON") from error
    if not isinstance(header, dict):
        raise RefusedError("its header is not a JSON object")
    # One that only just fits the stack here would overflow it wherever it is used next.
    level: list[object] = [header]
    for _ in range(_DEEPEST_HEADER):
        nested = (
            v.values() if isinstance(v, dict) else v for v in level if type(v) in (dict, list)
        )
        level = [value for values in nested for value in values]  # type: ignore[attr-defined]
    if level:
        raise RefusedError(f"its header is nested over {_DEEPEST_HEADER} deep")
    return header


def read_array(name: str, array: Array) -> Tensor:
    """A view of the array's bytes, which must not be written to.

    `Array.numpy` would copy them, and first allocate whatever size their header claims.
    """
    try:
        stream = io.BytesIO(array.data)
        if np.lib.format.read_magic(stream) != (1, 0):
            raise ValueError("not version 1.0 of NumPy's format")
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
        values = np.frombuffer(array.data, dtype, offset=stream.tell())
        if (dtype.kind not in "fib" and dtype != np.uint8) or len(values) != math.prod(shape):
            raise ValueError(f"{len(values)} values of type {dtype} for the shape {shape}")
        if not values.flags.aligned:
            raise ValueError("its values are not aligned")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.from_numpy(values.reshape(shape, order="F" if fortran_order else "C"))
    except (ValueError, TypeError, SyntaxError, TokenError, RecursionError, MemoryError) as error:
        raise RefusedError(f"{name!r} is not a readable array: {error}") from error


def read_reply(arrived: RecordDict | Failure) -> Reply:
    """The packet in a reply, or a failure that says why it cannot be read."""
    try:
        return arrived if isinstance(arrived, Failure) else from_content(arrived)
    except RefusedError as error:
        return Failure(printable(error))
