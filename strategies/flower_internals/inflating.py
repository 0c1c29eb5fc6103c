"""Put a message together from its pieces, with one copy of each array where Flower makes three."""

import json
from typing import Any

from flwr.app import Array

from strategies.flower_internals.hooks import hooking

with hooking():
    from flwr.app.message.arraychunk import ArrayChunk
    from flwr.supercore.inflatable.inflatable_object import (
        get_object_head_values_from_object_content as head_of,
    )
    from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

_MENTION = 128  # bytes that joining takes for each part, however small


def inflate(root: str, contents: dict[str, bytes]) -> Any:
    """The object that the piece `root` stands for. It uses up `contents`."""
    arrays: dict[str, Any] = {
        id_: _array(content, contents)
        for id_, content in contents.items()
        if head_of(content)[0] == "Array"
    }
    inflated = inflate_object_from_contents(root, contents, objects=arrays)
    contents.clear()
    return inflated


def arrays_size(contents: dict[str, bytes]) -> int:
    """The bytes that `inflate` would allocate: an array may name a chunk any number of times."""
    arrays = (content for content in contents.values() if head_of(content)[0] == "Array")
    return sum(len(contents[own]) + _MENTION for array in arrays for own in _chunks_of(array))


def _array(content: bytes, contents: dict[str, bytes]) -> Array:
    chunks = {chunk: _data_of(contents[chunk]) for chunk in head_of(content)[1]}
    # Flower checks the description, and is given no bytes to copy.
    array = Array.inflate(content, dict.fromkeys(chunks, ArrayChunk(memoryview(b""))))
    array.data = b"".join(chunks[own] for own in _chunks_of(content))
    return array


def _chunks_of(array: bytes) -> list[str]:
    children = head_of(array)[1]
    return [children[k] for k in json.loads(bytes(_body_of(array)))["arraychunk_ids"]]


def _data_of(chunk: bytes) -> memoryview:
    if head_of(chunk)[:2] != ("ArrayChunk", []):
        raise ValueError("a part of an array is not a plain chunk")
    return _body_of(chunk)


def _body_of(content: bytes) -> memoryview:
    return memoryview(content)[content.index(b"\0") + 1 :]
