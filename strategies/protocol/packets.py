"""What the parties send each other, independent of the transport."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

PROTOCOL_VERSION = 1
_LONGEST_REASON = 300

Value = TypeVar("Value")


class RefusedError(ValueError):
    """A message cannot be used. The text is the reason that goes into the audit log."""


@dataclass(frozen=True)
class Packet:
    """A header that JSON can hold, and named tensors."""

    header: Mapping[str, Any] = field(default_factory=dict)
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    received: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """The bytes behind those tensors that arrived in a message, to send them on without a copy."""

    def with_header(self, more: Mapping[str, Any]) -> "Packet":
        """The same packet, with these keys added to its header or replaced."""
        return replace(self, header={**self.header, **more})

    @property
    def size(self) -> int:
        """Bytes of header, names and tensors: all that is sent but the transport's framing."""
        tensors = sum(len(name) + tensor.nbytes for name, tensor in self.tensors.items())
        return len(json.dumps(self.header)) + tensors

    def check_version(self) -> None:
        """Raise `RefusedError` if the header names another version of the protocol."""
        version = self.header.get("version", PROTOCOL_VERSION)
        if version != PROTOCOL_VERSION:
            raise RefusedError(f"protocol version {version!r}, expected {PROTOCOL_VERSION}")


@dataclass(frozen=True)
class Failure:
    """Stands in for a packet that did not come, or cannot be read."""

    reason: str


Reply = Packet | Failure


def printable(text: object) -> str:
    """Text from another party, cut short and without control characters."""
    return "".join(c if c.isprintable() else " " for c in str(text)[:_LONGEST_REASON])


def canonical(content: Mapping[str, Any]) -> bytes:
    """The one spelling of a header or a line that is hashed and signed."""
    return json.dumps(content, sort_keys=True, separators=(",", ":")).encode()


def digest(tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> str:
    """The SHA-256 of a header and of tensors' names, types, shapes and bytes."""
    forms = {name: [str(tensor.dtype), list(tensor.shape)] for name, tensor in tensors.items()}
    total = hashlib.sha256(canonical({"header": header, "tensors": forms}))
    for name in sorted(tensors):
        total.update(
            tensors[name].detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
        )
    return total.hexdigest()


def prefixed(prefix: str, tensors: Mapping[str, Value]) -> dict[str, Value]:
    """The same values, with `prefix/` before each name."""
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `prefixed`."""
    start = f"{prefix}/"
    return {name[len(start) :]: t for name, t in tensors.items() if name.startswith(start)}


def bundle(replies: Mapping[int, Reply]) -> Packet:
    """Several devices' replies in one packet, which shares their tensors."""
    parts: dict[str, Any] = {}
    tensors: dict[str, Tensor] = {}
    received: dict[str, bytes] = {}
    for device, reply in replies.items():
        if isinstance(reply, Failure):
            parts[str(device)] = reply.reason
        else:
            parts[str(device)] = reply.header
            tensors |= prefixed(str(device), reply.tensors)
            received |= prefixed(str(device), reply.received)
    return Packet({"parts": parts}, tensors, received)


def unbundle(packet: Packet) -> dict[int, Reply]:
    """The inverse of `bundle`."""
    parts = packet.header.get("parts")
    if not isinstance(parts, dict) or not all(key.isdecimal() and len(key) < 21 for key in parts):
        raise RefusedError("the message does not list its devices")
    tensors, received = _grouped(packet.tensors), _grouped(packet.received)
    return {
        int(key): Packet(part, tensors[key], received[key])
        if isinstance(part, dict)
        else Failure(printable(part))
        for key, part in parts.items()
    }


def _grouped(values: Mapping[str, Value]) -> dict[str, dict[str, Value]]:
    groups: dict[str, dict[str, Value]] = defaultdict(dict)
    for path, value in values.items():
        key, _, name = path.partition("/")
        groups[key][name] = value
    return groups
