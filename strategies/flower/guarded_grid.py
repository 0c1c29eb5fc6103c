"""A grid for Flower's own loop, whose `send_and_receive` no single node can stall or deceive."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from flwr.app import Error, Message, RecordDict

from strategies.flower.exchange import NO_REPLY, content_of, exchange
from strategies.flower_internals.grids import WrappingGrid
from strategies.protocol.packets import Failure

Key = TypeVar("Key")

_EXPLAINED = 1000  # the code of an error whose reason is ours
_SPARE_BYTES = 1 << 26


def reply_limit(request: Message) -> int:
    """The most bytes for a reply. An ordinary client may use a wider type, and add records."""
    records = request.content.array_records.values()
    return 4 * sum(record.count_bytes() for record in records) + _SPARE_BYTES


class GuardedGrid(WrappingGrid):
    """Wraps a grid, so that each reply has a deadline, a size limit and a checked sender."""

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """One message for each request, with its true sender. An error says why it has no reply."""
        requests = dict(enumerate(messages))
        limit = max(map(reply_limit, requests.values()), default=0)
        return [
            Message(Error(_EXPLAINED, found.reason), reply_to=requests[number])
            if isinstance(found, Failure)
            else Message(found, reply_to=requests[number])
            for number, found in exchange(
                self.inner, requests, math.inf if timeout is None else timeout, limit
            )
        ]


def matched(
    requests: Mapping[Key, Message], replies: Iterable[Message]
) -> Iterator[tuple[Key, RecordDict | Failure]]:
    """Each request's key once, with the first reply that names that request."""
    # Without ids, these requests were never sent: a subclass sent its own to the same nodes.
    by_id = all(request.metadata.message_id for request in requests.values())
    waiting = {
        request.metadata.message_id if by_id else request.metadata.dst_node_id: key
        for key, request in requests.items()
    }
    for reply in replies:
        named = reply.metadata.reply_to_message_id if by_id else reply.metadata.src_node_id
        if named not in waiting:
            continue
        key = waiting.pop(named)
        if reply.has_error() and reply.error.code == _EXPLAINED:
            yield key, Failure(str(reply.error.reason))
        elif by_id or reply.has_error():
            yield key, content_of(reply, requests[key])
        else:
            yield key, reply.content
    yield from ((key, NO_REPLY) for key in waiting.values())
