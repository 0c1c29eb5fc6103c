"""`audit.jsonl`, in which each line's hash covers the line and the hash before it."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from strategies.protocol.packets import canonical


@dataclass(frozen=True)
class LogEnd:
    """Where the log ends."""

    lines: int = 0
    hash: str = ""


def line_hash(previous: str, line: Mapping[str, Any]) -> str:
    content = {key: value for key, value in line.items() if key != "hash"}
    return hashlib.sha256(previous.encode() + canonical(content)).hexdigest()


def extend(head: LogEnd, lines: Iterable[Mapping[str, Any]]) -> tuple[LogEnd, list[dict[str, Any]]]:
    """The lines with their numbers and hashes, and the head after them."""
    chained = []
    for line in lines:
        numbered = {"line": head.lines + 1, **line}
        head = LogEnd(head.lines + 1, line_hash(head.hash, numbered))
        chained.append(numbered | {"hash": head.hash})
    return head, chained
