"""Send requests, and take each one's reply until a deadline, whatever any single node does."""

import math
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from typing import TypeVar

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from strategies.flower import wire
from strategies.flower_internals.downloads import Downloads
from strategies.flower_internals.grids import has_superlink, is_from_superlink
from strategies.protocol.packets import Failure, Reply, printable

Key = TypeVar("Key")

_AT_ONCE = 10

NO_REPLY = Failure("no reply before the deadline")
_UNFINISHED = Failure("its reply had not fully arrived by the deadline")
LATE = (NO_REPLY, _UNFINISHED)
_NOT_SENT = Failure("the SuperLink did not take the request: the node is not registered")


def exchange(
    grid: Grid,
    requests: Mapping[Key, Message],
    timeout: float | Mapping[Key, float],
    most_bytes: float = math.inf,
) -> Iterator[tuple[Key, RecordDict | Failure]]:
    """Each request's key once, as its reply arrives. `most_bytes` limits a real node's reply.

    With a `timeout` for each key, any reply counts for as long as some other is awaited.
    """
    limits = timeout if isinstance(timeout, Mapping) else dict.fromkeys(requests, timeout)
    taken = {id_ for batch in _batches(grid, requests) for id_ in grid.push_messages(batch)}
    started = time.monotonic()
    waiting: dict[str, Key] = {}
    for key, request in requests.items():
        if (id_ := request.metadata.message_id) in taken:
            waiting[id_] = key
        else:
            yield key, _NOT_SENT
    inbox = Downloads(grid, most_bytes) if has_superlink(grid) else _WholeMessages(grid)
    with closing(inbox):
        while waiting:
            waited = time.monotonic() - started
            if (left := max(map(limits.__getitem__, waiting.values())) - waited) <= 0:
                break
            if not inbox.busy:  # Flower's own fixed pause can double the time of a small round
                time.sleep(min(max(waited / 20, 0.003), 1.0, left))
            for id_, reply in inbox.poll(list(waiting)):
                if id_ in waiting:
                    key = waiting.pop(id_)
                    yield key, content_of(reply, requests[key])
        for id_, key in waiting.items():
            yield key, _UNFINISHED if id_ in inbox.unfinished else NO_REPLY


def _batches(grid: Grid, requests: Mapping[Key, Message]) -> Iterator[list[Message]]:
    """The requests, a few at a time for a real SuperLink, which limits how long one call takes."""
    size = _AT_ONCE if has_superlink(grid) else max(1, len(requests))
    messages = list(requests.values())
    return (messages[start : start + size] for start in range(0, len(messages), size))


def exchange_packets(
    grid: Grid,
    requests: Mapping[Key, Message],
    timeout: float | Mapping[Key, float],
    most_bytes: float = math.inf,
) -> Iterator[tuple[Key, Reply]]:
    """As `exchange`, with each reply read as a packet."""
    for key, arrived in exchange(grid, requests, timeout, most_bytes):
        yield key, wire.read_reply(arrived)


def content_of(reply: Message | Failure, request: Message) -> RecordDict | Failure:
    """The reply's content, or a failure if it is an error or not from the node that was asked."""
    if isinstance(reply, Failure):
        return reply
    if reply.has_error():
        # Ray puts a traceback before the cause.
        lines = (reply.error.reason or "").strip().splitlines() or ["no reason given"]
        who = "the SuperLink reports" if is_from_superlink(reply) else "the node failed"
        return Failure(f"{who}: {printable(lines[-1])}")
    if reply.metadata.src_node_id != request.metadata.dst_node_id:
        return Failure("its reply claims to be from another node")
    if reply.metadata.reply_to_message_id != request.metadata.message_id:
        return Failure("its reply claims to answer another request")
    return reply.content


class _WholeMessages:
    """Replies from a simulation's grid, which has each whole or not at all."""

    busy = False
    unfinished: Collection[str] = ()

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def poll(self, asked: Collection[str]) -> Iterator[tuple[str, Message]]:
        for reply in self._grid.pull_messages(asked):
            yield reply.metadata.reply_to_message_id, reply

    def close(self) -> None:
        """Nothing is ever half fetched."""
