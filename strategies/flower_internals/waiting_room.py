"""Hold back "no message" until there is one, so that idle nodes cost the SuperLink little.

Nodes ask every three seconds, and 200 of them would take all of its time. Only Flower's own empty
answer to an authenticated node waits here, so a connection that breaks loses no message.
"""

import asyncio
from contextlib import suppress

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from strategies.flower_internals.hooks import hooking

with hooking():
    from flwr.proto.fleet_pb2 import PullMessagesRequest
    from flwr.proto.runtime_pb2 import PushAppMessagesRequest

LONGEST_WAIT = 20.0
"""Seconds. A node gives up on a request after 30."""

_NODE_ASKS, _NODE_CONFIRMS = "/v1/fleet/pull-messages", "/v1/fleet/confirm-message-received"
_SERVER_SENDS, _SERVER_ASKS = "/v1/runtime/push-messages", "/v1/runtime/pull-messages"
PATHS = _NODE_ASKS, _NODE_CONFIRMS, _SERVER_SENDS, _SERVER_ASKS


class WaitingRoom:
    """ASGI middleware that turns the nodes' polling into long polling."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._waiting: dict[int, asyncio.Event] = {}
        self._addressed: set[int] = set()
        # A confirmation deletes the message. If the server still sends its pieces, the run fails.
        self._all_sent = asyncio.Event()
        self._all_sent.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path")
        if path == _NODE_CONFIRMS and not await _in_time(self._all_sent):
            return await Response(status_code=503)(scope, receive, send)  # it tries again
        if path == _SERVER_SENDS:
            self._all_sent.clear()
        if path == _SERVER_ASKS:  # so it has sent all of its messages' pieces
            self._wake()
        if path not in (_NODE_ASKS, _SERVER_SENDS):
            return await self._app(scope, receive, send)
        body, answer = await self._answered(scope, receive)
        if answer[0]["status"] == 200:
            if path == _SERVER_SENDS:
                messages = PushAppMessagesRequest.FromString(body).messages_list
                self._addressed |= {own.metadata.dst_node_id for own in messages}
            elif not any(part.get("body") for part in answer):
                await self._wait(PullMessagesRequest.FromString(body).node.node_id)
        for part in answer:
            await send(part)
        return None

    async def _answered(self, scope: Scope, receive: Receive) -> tuple[bytes, list[Message]]:
        body, answer = bytearray(), []

        async def noting() -> Message:
            body.extend((part := await receive()).get("body", b""))
            return part

        async def keeping(part: Message) -> None:
            answer.append(part)

        await self._app(scope, noting, keeping)
        return bytes(body), answer

    def _wake(self) -> None:
        self._all_sent.set()
        for node in self._addressed:
            self._waiting.setdefault(node, asyncio.Event()).set()
        self._addressed.clear()

    async def _wait(self, node: int) -> None:
        """Wait until the node has a message, which may have come while it was being answered."""
        called = self._waiting.setdefault(node, asyncio.Event())
        await _in_time(called)
        called.clear()


async def _in_time(event: asyncio.Event) -> bool:
    with suppress(TimeoutError):
        return await asyncio.wait_for(event.wait(), LONGEST_WAIT)
    return False
