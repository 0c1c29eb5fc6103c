"""Tell Flower's grids apart, and wrap one. A grid is the server's connection to its nodes."""

from collections.abc import Iterable
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from strategies.flower_internals.hooks import hooking

with hooking():
    from flwr.common.constant import SUPERLINK_NODE_ID
    from flwr.supercore.constant import TaskType
    from flwr.superlink.grid import HttpGrid, InMemoryGrid

    _SIMULATION = TaskType.SIMULATION


class WrappingGrid(Grid):
    """Passes every call on to `inner`, except `send_and_receive`, which a subclass defines."""

    def __init__(self, grid: Grid) -> None:
        self.inner = grid

    @property
    def run(self) -> Any:
        return self.inner.run

    def set_run(self, run: Any) -> None:
        self.inner.set_run(run)

    def create_message(self, *arguments: Any, **options: Any) -> Message:
        return self.inner.create_message(*arguments, **options)

    def get_node_ids(self) -> Iterable[int]:
        return self.inner.get_node_ids()

    def get_nodes(self) -> Iterable[Any]:
        return self.inner.get_nodes()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self.inner.push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self.inner.pull_messages(message_ids)


def unguarded(grid: Grid) -> Grid:
    """The grid inside our own wrapper, or else the grid itself."""
    return grid.inner if isinstance(grid, WrappingGrid) else grid


def has_superlink(grid: Grid) -> bool:
    """Whether it is Flower's own grid to a real SuperLink, or our wrapper of one."""
    return isinstance(unguarded(grid), HttpGrid)


def is_flowers_own(grid: Grid) -> bool:
    """Whether Flower made it, and not the user."""
    return isinstance(grid, HttpGrid | InMemoryGrid)


def is_simulation(grid: Grid) -> bool:
    """Whether Flower simulates the nodes. No node has a say in that, and in doubt they are real.

    Only Flower's simulation makes an `InMemoryGrid`. A grid that wraps one is known by its run's
    type, which the SuperLink sets.
    """
    if isinstance(unguarded(grid), InMemoryGrid):
        return True
    return hasattr(grid, "run") and grid.run.primary_task_type == _SIMULATION


def is_from_superlink(reply: Message) -> bool:
    """Whether the SuperLink wrote it in a node's place, as it does for one that is unavailable."""
    return reply.metadata.src_node_id == SUPERLINK_NODE_ID
