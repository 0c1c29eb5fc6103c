"""The grid of a ServerApp that shares its machine, and a shelf, with our SuperLink."""

from collections.abc import Iterable
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from strategies.flower_internals.grids import WrappingGrid
from strategies.flower_internals.hooks import hooking, require
from strategies.flower_internals.shelf import Shelf

with hooking():
    from flwr.supercore.inflatable.inflatable_object import (
        get_all_nested_objects,
        no_object_id_recompute,
    )
    from flwr.superlink.grid import HttpGrid

require(HttpGrid, "_check_message", "_try_push_messages")


class LocalGrid(WrappingGrid):
    """Sends the pieces of messages as files. `Downloads` reads those of replies likewise."""

    inner: Any

    def __init__(self, grid: Grid, shelf: Shelf) -> None:
        super().__init__(grid)
        self.shelf = shelf

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """As Flower's, which then has to send only what the SuperLink did not find on offer."""
        batch, shelf = list(messages), self.shelf
        pieces: dict[str, Any] = {}
        with no_object_id_recompute():  # `HttpGrid.push_messages` would hash every piece again
            for message in batch:
                message.metadata.__dict__["_message_id"] = message.object_id
                self.inner._check_message(message)
                pieces |= get_all_nested_objects(message.content)
            try:
                for id_, piece in pieces.items():
                    if not (shelf.stored / id_).exists():
                        shelf.write(shelf.outbox / id_, piece.deflate())
                return list(self.inner._try_push_messages(self.run.run_id, batch))
            finally:
                for left in shelf.outbox.iterdir():
                    left.unlink(missing_ok=True)

    def send_and_receive(self, messages: Iterable[Message], **options: Any) -> Iterable[Message]:
        return list(self.inner.send_and_receive(messages, **options))
