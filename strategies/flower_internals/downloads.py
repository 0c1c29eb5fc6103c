"""Replies from a real SuperLink, each fetched so that it cannot hold up or spoil another.

`HttpGrid.pull_messages` waits up to two hours for a reply's pieces, raises if they are not a
message, and returns what the sender wrote about itself. So this goes to the Runtime API below it.
"""

import math
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import httpx
from flwr.app import Message

from strategies.flower_internals.grids import unguarded
from strategies.flower_internals.hooks import hooking, require
from strategies.flower_internals.inflating import arrays_size, inflate
from strategies.flower_internals.local_grid import LocalGrid
from strategies.protocol.packets import Failure, RefusedError, printable

with hooking():
    from flwr.common.serde import message_from_proto
    from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, PullObjectRequest
    from flwr.proto.runtime_pb2 import PullAppMessagesRequest
    from flwr.supercore.inflatable.inflatable_object import (
        get_object_head_values_from_object_content as head_of,
    )
    from flwr.supercore.runtime import RuntimeHttpClient
    from flwr.superlink.grid import HttpGrid

require(HttpGrid, "_runtime_client")
require(RuntimeHttpClient, "PullMessages", "PullObject", "ConfirmMessageReceived")

_TURN = 0.25  # seconds for one reply's pieces, before the others get theirs
_LONGEST_QUIET = 0.5  # seconds between lists without news, which may show that a node is gone
_MOST_FLOWING = 1 << 26  # bytes of half-fetched replies, above which the later ones wait


@dataclass
class _Download:
    root: str
    missing: list[str]
    contents: dict[str, bytes] = field(default_factory=dict)
    size: int = 0


class Downloads:
    """The replies on their way through a SuperLink's grid, each of at most `most_bytes`."""

    def __init__(self, grid: Any, most_bytes: float) -> None:
        self._shelf = grid.shelf if isinstance(grid, LocalGrid) else None
        self._news, self._listed_at = b"", -math.inf
        grid = unguarded(grid)
        self._client, self._most_bytes = grid._runtime_client, most_bytes
        self._sender: dict[str, Any] = {"node": grid.node, "run_id": grid.run.run_id}
        self.unfinished: dict[str, _Download] = {}
        self.busy = False
        """Whether the last poll left pieces that are ready."""

    def poll(self, asked: Collection[str]) -> Iterator[tuple[str, Message | Failure]]:
        """What has become whole, or has failed, by the id of the request that it answers."""
        self.busy = False
        if self._is_worth_listing():
            yield from self._list([id_ for id_ in asked if id_ not in self.unfinished])
        flowing = 0
        for id_, download in list(self.unfinished.items()):
            if flowing > _MOST_FLOWING:
                break
            try:
                was_busy, self.busy = self.busy, False
                is_whole = self._advance(download)
                # One that stalls does not count, or it could keep the others waiting.
                flowing, self.busy = flowing + download.size * self.busy, was_busy or self.busy
                if not is_whole:
                    continue
                arrived: Message | Failure = self._inflated(download)
            except RefusedError as error:
                arrived = Failure(str(error))
            self._release(self.unfinished.pop(id_).root)
            download.contents.clear()
            yield id_, arrived

    def close(self) -> None:
        """Let the SuperLink delete the replies that never became whole."""
        for download in self.unfinished.values():
            self._release(download.root)

    def _is_worth_listing(self) -> bool:
        """Whether to ask for new replies. Asking all the time would slow down their storing."""
        if self._shelf is None:
            return True
        news, now = self._shelf.news(), time.monotonic()
        if news == self._news and now - self._listed_at < _LONGEST_QUIET:
            return False
        self._news, self._listed_at = news, now
        return True

    def _list(self, asked: list[str]) -> Iterator[tuple[str, Message | Failure]]:
        try:
            request = PullAppMessagesRequest(message_ids=asked)
            listed = self._client.PullMessages(request).messages_list if asked else ()
        except httpx.HTTPStatusError:  # an envelope that the SuperLink stored, and cannot read
            if len(asked) == 1:
                yield asked[0], Failure("the SuperLink cannot read its reply")
            else:
                yield from (found for id_ in asked for found in self._list([id_]))
            return
        for envelope in listed:
            id_, root = envelope.metadata.reply_to_message_id, envelope.metadata.message_id
            if id_ in asked and not envelope.HasField("error"):
                self.unfinished[id_] = _Download(root, [root])
                continue
            self._release(root)
            if id_ in asked:  # and not a message that some node sent unasked
                yield id_, message_from_proto(envelope)

    def _advance(self, download: _Download) -> bool:
        """Whether it is whole. Pieces are found from the pieces, not from the sender's list."""
        turn_ends = time.monotonic() + _TURN
        while download.missing:
            if (piece := download.missing[-1]) in download.contents:
                download.missing.pop()
                continue
            if time.monotonic() > turn_ends:
                self.busy = True
                return False
            if not (content := self._fetch(piece)):
                return False
            download.contents[piece] = content
            download.size += len(content)
            self._require_within_limit(download.size)
            download.missing += head_of(content)[1]
        return True

    def _fetch(self, piece: str) -> bytes:
        """The piece, or no bytes if it is still to come."""
        if self._shelf and (content := self._shelf.read(piece)):
            return content
        pulled = self._client.PullObject(PullObjectRequest(object_id=piece, **self._sender))
        if not pulled.object_found:
            raise RefusedError("its reply is incomplete: a piece of it is missing")
        return bytes(pulled.object_content)

    def _inflated(self, download: _Download) -> Message:
        try:
            self._require_within_limit(arrays_size(download.contents))
            message = inflate(download.root, download.contents)
            if not isinstance(message, Message) or message.has_error():
                raise TypeError("it is not what its envelope says")
        except RefusedError:
            raise
        except Exception as error:  # whatever Flower's parsers make of a stranger's bytes
            cause = printable(f"{type(error).__name__}: {error}")
            raise RefusedError(f"its reply is not a readable message: {cause}") from error
        return message

    def _require_within_limit(self, size: int) -> None:
        if size > self._most_bytes:
            raise RefusedError(f"its reply is over the limit of {self._most_bytes:,} bytes")

    def _release(self, root: str) -> None:
        request = ConfirmMessageReceivedRequest(message_object_id=root, **self._sender)
        with suppress(httpx.HTTPStatusError):
            self._client.ConfirmMessageReceived(request)
