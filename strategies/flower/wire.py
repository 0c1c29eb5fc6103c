"""Packets as Flower messages, and back. What arrives is untrusted, and is never unpickled."""

import io
import json
import math
import time
import warnings
from collections.abc import Iterable, Iterator
from tokenize import TokenError

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from strategies.protocol.packets import Failure, Packet, RefusedError, Reply, printable

HEADER = "floa"
ARRAYS = "arrays"
LONGEST_HEADER = 1 << 22
NO_REPLY = Failure("no reply before the deadline")

# The bytes behind each tensor that arrived, so that a round's updates go on without a copy.
_received = WeakTensorKeyDictionary()


def to_content(packet: Packet) -> RecordDict:
    arrays = ArrayRecord({name: _to_array(tensor) for name, tensor in packet.tensors.items()})
    return RecordDict({HEADER: ConfigRecord({"json": json.dumps(packet.header)}), ARRAYS: arrays})


def _to_array(tensor: Tensor) -> Array:
    if tensor not in _received:
        return Array(tensor)
    return Array(str(tensor.numpy().dtype), tuple(tensor.shape), "numpy.ndarray", _received[tensor])


def from_content(content: RecordDict) -> Packet:
    records = list(content.array_records.values())
    if len(records) > 1:
        raise RefusedError(f"has {len(records)} array records, expected one")
    tensors = {name: read_array(name, a) for record in records for name, a in record.items()}
    if HEADER not in content.config_records:
        return Packet({}, tensors)
    text = content.config_records[HEADER].get("json")
    if not isinstance(text, str) or len(text) > LONGEST_HEADER:
        raise RefusedError(f"its header is not text of at most {LONGEST_HEADER} characters")
    try:
        header = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RefusedError("its header is not JSON") from error
    if not isinstance(header, dict):
        raise RefusedError("its header is not a JSON object")
    return Packet(header, tensors)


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
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            tensor = torch.from_numpy(values.reshape(shape, order="F" if fortran_order else "C"))
        _received[tensor] = array.data
        return tensor
    except (ValueError, TypeError, SyntaxError, TokenError, RecursionError, MemoryError) as error:
        raise RefusedError(f"{name!r} is not a readable array: {error}") from error


def read_reply(message: Message, most_bytes: float = math.inf) -> Reply:
    if message.has_error():
        # Ray puts a traceback before the cause.
        lines = (message.error.reason or "").strip().splitlines() or ["no reason given"]
        return Failure(f"the node failed: {printable(lines[-1])}")
    size = sum(
        len(a.data) for record in message.content.array_records.values() for a in record.values()
    )
    if size > most_bytes:
        return Failure(f"its {size:,} bytes are over the limit of {most_bytes:,}")
    try:
        return from_content(message.content)
    except RefusedError as error:
        return Failure(printable(error))


def send(grid: Grid, messages: Iterable[Message], timeout: float) -> Iterator[Message]:
    """Like `Grid.send_and_receive`, whose fixed pause can double the time of a small round."""
    waiting = set(grid.push_messages(messages))
    started = time.monotonic()
    while waiting and (waited := time.monotonic() - started) < timeout:
        time.sleep(min(max(waited / 20, 0.003), 1.0))
        for reply in grid.pull_messages(waiting):
            waiting.discard(reply.metadata.reply_to_message_id)
            yield reply


def ask(grid: Grid, node: int, message_type: str, packet: Packet, timeout: float) -> Reply:
    replies = list(send(grid, [Message(to_content(packet), node, message_type)], timeout))
    return read_reply(replies[0]) if replies else NO_REPLY
